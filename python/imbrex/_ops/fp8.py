"""A linear layer whose three products are in FP8."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from imbrex._ops import linear as plain
from imbrex._ops.arithmetic import save_factors
from imbrex._ops.operator import operator
from imbrex._ops.run import Run
from imbrex._runtime.native import native


def _in_fp8(run: Run, gradients: str, function: Callable[..., Any], *args: Any) -> Any:
    try:
        native.use_fp8(native.Fp8[gradients])
        return function(run, *args)
    finally:
        native.use_fp8(native.Fp8.none)


@operator(
    "fp8_linear(Tensor input, Tensor weight, Tensor? bias, str gradients) -> Tensor",
    lambda *_: ["linear", "fp8"],
    flops=plain.product_flops,
)
def fp8_linear(run: Run, input: Tensor, weight: Tensor, bias: Tensor | None, gradients: str) -> Any:
    return _in_fp8(run, gradients, plain.linear.function, input, weight, bias)


@operator(
    "fp8_linear_backward(Tensor dout, Tensor? input, Tensor? weight, bool bias, bool by_columns, str gradients)"
    " -> (Tensor?, Tensor?, Tensor?)",
    lambda *_: ["linear", "fp8"],
    flops=plain.backward_flops,
    stock=lambda *args: plain.stock_linear_backward(*args[:5], None),  # type: ignore[call-arg]
)
def _backward(run: Run, *args: Any) -> Any:
    return _in_fp8(run, args[5], plain.linear_backward.function, *args[:5], None)


def _save(ctx: Any, out: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None, gradients: str) -> None:
    save_factors(ctx, out, input, weight)
    ctx.options = plain.lies_by_columns(weight), gradients


@fp8_linear.gradient(_save)
def _(ctx: Any, dout: Tensor) -> Any:
    return *_backward(dout, *ctx.saved_tensors, ctx.needs_input_grad[2], *ctx.options), None
