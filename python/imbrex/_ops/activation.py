"""Activations, by the names of `native.Activation`. With a `gain`, the result is multiplied by it: a gate."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.eligibility import (
    unsupported_option,
    unsupported_reason,
)
from imbrex._dispatch.operator import operator, stock_gradients
from imbrex._dispatch.routes import Result, route
from imbrex._dispatch.run import Run
from imbrex._runtime.native import native


class Activation(NamedTuple):
    counts_as: str
    stock: Callable[[Tensor], Tensor]


ACTIVATIONS = {
    "gelu": Activation("gelu", F.gelu),
    "gelu_tanh": Activation("gelu", partial(F.gelu, approximate="tanh")),
    "silu": Activation("silu", F.silu),
}


def names(gain: Tensor | None, function: str) -> list[str]:
    return [ACTIVATIONS[function].counts_as, *["mul"] * (gain is not None)]


def for_native(input: Tensor, gain: Tensor | None, function: str) -> Any:
    return native.Activated(native.Activation[function], input, gain)


def stock_activate(input: Tensor, gain: Tensor | None, function: str) -> Tensor:
    value = ACTIVATIONS[function].stock(input)
    return value if gain is None else value * gain


@operator("activate(Tensor input, Tensor? gain, str function) -> Tensor", lambda *args: names(*args[-2:]))
def activate(run: Run, input: Tensor, gain: Tensor | None, function: str) -> Tensor:
    out = run.empty_like(input)
    run(lambda: native.activate(for_native(input, gain, function), out))
    return out


def _stock_backward(dout: Tensor, input: Tensor, gain: Tensor | None, function: str) -> tuple[Tensor | None, ...]:
    return stock_gradients(partial(stock_activate, function=function), [input, gain], dout)


@operator(
    "activate_backward(Tensor dout, Tensor input, Tensor? gain, str function) -> (Tensor, Tensor?)",
    lambda *args: names(*args[-2:]),
    stock=_stock_backward,
)
def activate_backward(
    run: Run, dout: Tensor, input: Tensor, gain: Tensor | None, function: str
) -> tuple[Tensor, Tensor | None]:
    gradients = run.empty_like(input), None if gain is None else run.empty_like(gain)
    run(lambda: native.activate_backward(for_native(input, gain, function), dout, *gradients))
    return gradients


def _save(ctx: Any, out: Tensor, input: Tensor, gain: Tensor | None, function: str) -> None:
    ctx.function = function
    ctx.save_for_backward(input, gain)


@activate.gradient(_save)
def _(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    return *activate_backward(dout, *ctx.saved_tensors, ctx.function), None


@route("gelu", [F.gelu], 1 << 16)
def try_gelu(input: Tensor, approximate: str = "none", **options: Any) -> Result:
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', but is {approximate!r}")
    reason = unsupported_reason(input) or unsupported_option(options)
    return reason or activate(input, None, "gelu" if approximate == "none" else "gelu_tanh")


@route("silu", [F.silu], 1 << 17)
def try_silu(input: Tensor, inplace: bool = False) -> Result:
    return unsupported_reason(input) or ("no kernel in place" if inplace else activate(input, None, "silu"))
