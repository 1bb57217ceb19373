"""Activations, by the names of `native.Activation`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from imbrex._operator import Run, operator, stock_gradients
from imbrex._runtime import native


class Activation(NamedTuple):
    counts_as: str
    stock: Callable[[Tensor], Tensor]


ACTIVATIONS = {
    "gelu": Activation("gelu", F.gelu),
    "gelu_tanh": Activation("gelu", partial(F.gelu, approximate="tanh")),
}


def _names(*args: Any) -> tuple[str]:
    return (ACTIVATIONS[args[-1]].counts_as,)


@operator("activate(Tensor input, str function) -> Tensor", _names)
def activate(run: Run, input: Tensor, function: str) -> Tensor:
    out = run.empty_like(input)
    run(native.activate, native.Activation[function], input, out)
    return out


def _stock_backward(dout: Tensor, input: Tensor, function: str) -> Tensor | None:
    return stock_gradients(ACTIVATIONS[function].stock, [input], dout)[0]


@operator("activate_backward(Tensor dout, Tensor input, str function) -> Tensor", _names, stock=_stock_backward)
def activate_backward(run: Run, dout: Tensor, input: Tensor, function: str) -> Tensor:
    dinput = run.empty_like(input)
    run(native.activate_backward, native.Activation[function], dout, input, dinput)
    return dinput


def _save(ctx: Any, out: Tensor, input: Tensor, function: str) -> None:
    ctx.function = function
    ctx.save_for_backward(input)


@activate.gradient(_save)
def _(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
    return activate_backward(dout, *ctx.saved_tensors, ctx.function), None
