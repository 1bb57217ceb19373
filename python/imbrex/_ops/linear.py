"""Matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from imbrex._ops.arithmetic import save_factors, sum_to
from imbrex._ops.layout import broadcast
from imbrex._ops.operator import operator
from imbrex._ops.run import Run
from imbrex._runtime.native import native

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def product_flops(out: Tensor, input: Tensor, *_: Any) -> int:
    return 2 * out.numel() * input.shape[-1]


@operator("matmul(Tensor input, Tensor other) -> Tensor", "matmul", flops=product_flops, stock=torch.matmul)
def matmul(run: Run, input: Tensor, other: Tensor) -> Tensor:
    """Both have two or more dimensions."""
    out = run.empty((*broadcast(input.shape[:-2], other.shape[:-2]), *input.shape[-2:-1], *other.shape[-1:]))
    run(native.matmul, input, other, out)
    return out


@matmul.gradient(save_factors)
def _(ctx: Any, dout: Tensor) -> tuple[Tensor | None, Tensor | None]:
    input, other = ctx.saved_tensors
    return (
        None if other is None else sum_to(matmul(dout, other.mT), ctx.shapes[0]),
        None if input is None else sum_to(matmul(input.mT, dout), ctx.shapes[1]),
    )


@operator("linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor", "linear", flops=product_flops)
def linear(run: Run, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = run.empty((*input.shape[:-1], *weight.shape[:1]))
    run(native.linear, input, weight, bias, out)
    return out


@operator("patch_linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor", "linear", flops=product_flops)
def patch_linear(run: Run, *args: Any) -> Any:
    """Always in full precision. Filters cancel most of a smooth patch, which magnifies the rounding of its pixels."""
    run(native.allow_high_precision, False)
    return linear.function(run, *args)


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def stock_linear_backward(
    dout: Tensor, input: Tensor | None, weight: Tensor | None, bias: bool, _: bool, so_far: Tensor | None
) -> Gradients:
    return (
        None if weight is None else dout @ weight if so_far is None else dout @ weight + so_far,
        None if input is None else as_matrix(dout).t() @ as_matrix(input),
        as_matrix(dout).sum(0) if bias else None,
    )


def backward_flops(gradients: Gradients, dout: Tensor, *_: Any) -> int:
    return sum(2 * dout.numel() * gradient.shape[-1] for gradient in gradients[:2] if gradient is not None)


def lies_by_columns(weight: Tensor) -> bool:
    return bool(weight.stride(0) < weight.stride(1))


def empty_gradients(
    run: Run, input_shape: Sequence[int], outputs: int, wanted: Sequence[bool], by_columns: bool
) -> Gradients:
    """A weight's gradient has to lie as the weight does, by rows or `by_columns`, or autograd copies it."""
    return (
        run.summable(run.empty(input_shape)) if wanted[0] else None,  # other layers may share the input
        run.empty((outputs, input_shape[-1]), (1, outputs) if by_columns else None, is_gradient=True)
        if wanted[1]
        else None,
        run.empty((outputs,)) if wanted[2] else None,
    )


@operator(
    "linear_backward(Tensor dout, Tensor? input, Tensor? weight, bool bias, bool by_columns, Tensor? so_far)"
    " -> (Tensor?, Tensor?, Tensor?)",
    "linear",
    flops=backward_flops,
    stock=stock_linear_backward,
)
def linear_backward(
    run: Run,
    dout: Tensor,
    input: Tensor | None,
    weight: Tensor | None,
    bias: bool,
    by_columns: bool,
    so_far: Tensor | None,
) -> Gradients:
    """Each of `input` and `weight` that is given yields the other's gradient. The input's is added to `so_far`."""
    width = next((tensor.shape[-1] for tensor in (input, weight) if tensor is not None), 0)
    wanted = weight is not None, input is not None, bias
    gradients = empty_gradients(run, (*dout.shape[:-1], width), dout.shape[-1], wanted, by_columns)
    run(lambda: native.linear_backward(dout, input, weight, native.LinearGradients(*gradients), so_far))
    return gradients


def _save_linear(ctx: Any, out: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    save_factors(ctx, out, input, weight)
    ctx.by_columns = lies_by_columns(weight)


@linear.gradient(_save_linear)
@patch_linear.gradient(_save_linear)
def _(ctx: Any, dout: Tensor) -> Any:
    return linear_backward(dout, *ctx.saved_tensors, ctx.needs_input_grad[2], ctx.by_columns, None)
