"""Takes over the activations. A gate multiplies one's result by a `gain`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.eligibility import (
    unsupported_option,
    unsupported_reason,
)
from imbrex._dispatch.operator import Gradients, operator, stock_gradients
from imbrex._dispatch.routes import Result, route
from imbrex._dispatch.run import Run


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


def stock_activate(input: Tensor, gain: Tensor | None, function: str) -> Tensor:
    value = ACTIVATIONS[function].stock(input)
    return value if gain is None else value * gain


@operator("activate(Tensor input, Tensor? gain, str function) -> Tensor", names)
def activate(run: Run, input: Tensor, gain: Tensor | None, function: str) -> Tensor:
    out = run.empty_like(input)
    run("activate", function=function, input=input, gain=gain, out=out)
    return out


def _stock_backward(dout: Tensor, input: Tensor, gain: Tensor | None, function: str) -> tuple[Tensor | None, ...]:
    return stock_gradients(partial(stock_activate, function=function), [input, gain], dout)


@operator(
    "activate_backward(Tensor dout, Tensor input, Tensor? gain, str function) -> (Tensor, Tensor?)",
    names,
    stock=_stock_backward,
)
def activate_backward(
    run: Run, dout: Tensor, input: Tensor, gain: Tensor | None, function: str
) -> tuple[Tensor, Tensor | None]:
    dinput, dgain = run.empty_like(input), None if gain is None else run.empty_like(gain)
    run("activate_backward", function=function, input=input, gain=gain, dout=dout, dinput=dinput, dgain=dgain)
    return dinput, dgain


def _save(ctx: Any, input: Tensor, gain: Tensor | None, function: str) -> None:
    ctx.function = function
    ctx.save_for_backward(input, gain)


@activate.gradient(_save)
def _(ctx: Any, dout: Tensor) -> Gradients:
    input, gain = ctx.saved_tensors
    dinput, dgain = activate_backward(dout, input, gain, ctx.function)
    return {"input": dinput, "gain": dgain}


@route("gelu", [F.gelu], 1 << 16)
def try_gelu(input: Tensor, approximate: str = "none", **options: Any) -> Result:
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', but is {approximate!r}")
    reason = unsupported_reason(input) or unsupported_option(options)
    return reason or activate(input, None, "gelu" if approximate == "none" else "gelu_tanh")


@route("silu", [F.silu], 1 << 17)
def try_silu(input: Tensor, inplace: bool = False) -> Result:
    return unsupported_reason(input) or ("no kernel in place" if inplace else activate(input, None, "silu"))
