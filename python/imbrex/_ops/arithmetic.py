"""Takes over add and mul with broadcasting, sums, and the transposing copy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from imbrex._dispatch.eligibility import (
    FLOATS,
    unsupported_option,
    unsupported_reason,
    widened,
)
from imbrex._dispatch.operator import Gradients, operator
from imbrex._dispatch.routes import Result, larger, route
from imbrex._dispatch.run import Run
from imbrex._dispatch.strides import broadcast, strides_like


@operator("contiguous(Tensor input) -> Tensor", "copy", is_call=False)
def contiguous(run: Run, input: Tensor) -> Tensor:
    out = run.empty(input.shape)
    run("copy", input=input, out=out)
    return out


@contiguous.gradient(save=lambda: None)
def _(ctx: Any, dout: Tensor) -> Gradients:
    return {"input": dout}


def _stock_sum(input: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return input.sum(axes, keepdim) if axes else input.clone()


@operator("sum(Tensor input, int[] axes, bool keepdim) -> Tensor", "sum", stock=_stock_sum)
def sum_over(run: Run, input: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    """`axes` count from the front."""
    kept_shape = [1 if axis in axes else size for axis, size in enumerate(input.shape)]
    out = run.empty(kept_shape if keepdim else [size for axis, size in enumerate(input.shape) if axis not in axes])
    run("sum", input=input, out=out.view(kept_shape))
    return out


def _save_sum(ctx: Any, input: Tensor, axes: list[int], keepdim: bool) -> None:
    ctx.shape, ctx.dropped_axes = input.shape, [] if keepdim else sorted(axes)


@sum_over.gradient(_save_sum)
def _(ctx: Any, dout: Tensor) -> Gradients:
    for axis in ctx.dropped_axes:
        dout = dout.unsqueeze(axis)
    return {"input": dout.expand(ctx.shape)}


def sum_to(gradient: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns the gradient of an operand that was broadcast from `shape`."""
    if gradient.shape == shape:
        return gradient
    extra = gradient.dim() - len(shape)
    axes = [axis for axis in range(gradient.dim()) if axis < extra or shape[axis - extra] == 1]
    return sum_over(gradient, axes, True).view(shape)  # type: ignore[no-any-return]


def scalar(value: float, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)


def _result_type(input: Tensor, other: Tensor) -> torch.dtype:
    """A tensor with no dimensions does not widen one that has some."""
    if input.dtype == other.dtype or (input.dim() > 0) != (other.dim() > 0):
        return other.dtype if input.dim() == 0 else input.dtype
    return torch.promote_types(input.dtype, other.dtype)


def _empty_result(run: Run, input: Tensor, other: Tensor) -> Tensor:
    shape = broadcast(input.shape, other.shape)
    return run.empty(shape, strides_like(shape, input, other), _result_type(input, other))


@operator("mul(Tensor input, Tensor other) -> Tensor", "mul", stock=torch.mul)
def mul(run: Run, input: Tensor, other: Tensor) -> Tensor:
    out = _empty_result(run, input, other)
    run("mul", input=input, other=other, out=out)
    return out


def save_factors(ctx: Any, input: Tensor, other: Tensor) -> None:
    """Each factor of a product is needed only for the other's gradient."""
    ctx.input_shape, ctx.other_shape = input.shape, other.shape
    ctx.save_for_backward(input if ctx.needs.other else None, other if ctx.needs.input else None)


@mul.gradient(save_factors)
def _(ctx: Any, dout: Tensor) -> Gradients:
    input, other = ctx.saved_tensors
    return {
        "input": None if other is None else sum_to(mul(dout, other), ctx.input_shape),
        "other": None if input is None else sum_to(mul(dout, input), ctx.other_shape),
    }


@operator("add(Tensor input, Tensor other, float alpha) -> Tensor", "add")
def add(run: Run, input: Tensor, other: Tensor, alpha: float) -> Tensor:
    out = _empty_result(run, input, other)
    run("add", input=input, other=other, alpha=alpha, out=out)
    return out


def _save_add(ctx: Any, input: Tensor, other: Tensor, alpha: float) -> None:
    ctx.input_shape, ctx.other_shape, ctx.alpha = input.shape, other.shape, alpha


@add.gradient(_save_add)
def _(ctx: Any, dout: Tensor) -> Gradients:
    dinput = sum_to(dout, ctx.input_shape) if ctx.needs.input else None
    dother = sum_to(dout, ctx.other_shape) if ctx.needs.other else None
    if dother is not None and ctx.alpha != 1:
        dother = mul(dother, scalar(ctx.alpha, dother.device))
    return {"input": dinput, "other": dother}


def _other_operand(input: Tensor, other: Any, options: dict[str, Any]) -> Tensor | str:
    is_number = isinstance(other, int | float)
    if reason := unsupported_reason(input, None if is_number else other) or unsupported_option(options):
        return reason
    if is_number and input.dim() == 0 and input.dtype != torch.float32:
        return "no kernel for a 16-bit scalar and a number"
    if is_number:
        is_finite = abs(other) <= torch.finfo(torch.float32).max
        return scalar(other, input.device) if is_finite else "the number is not finite"
    if other is None or other.dtype not in FLOATS:
        return "no kernel for operands of different types"
    return other  # type: ignore[no-any-return]


def _broadcast_work(input: Tensor, other: Any = None, *_: Any, **__: Any) -> int:
    return larger(input.numel(), other.numel()) if isinstance(other, Tensor) else input.numel()


@route("add", [torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__], 1 << 18, _broadcast_work)
def try_add(input: Tensor, other: Any = None, *old_style: Any, alpha: Any = 1, **options: Any) -> Result:
    if old_style or type(alpha) not in (int, float):
        return "no kernel for such an alpha"
    other = _other_operand(input, other, options)
    return other if isinstance(other, str) else add(input, other, float(alpha))


@route("mul", [torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__], 1 << 18, _broadcast_work)
def try_mul(input: Tensor, other: Any = None, **options: Any) -> Result:
    other = _other_operand(input, other, options)
    return other if isinstance(other, str) else mul(input, other)


def try_sum(input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Result:
    if options.get("dtype") == getattr(input, "dtype", None):
        options = {**options, "dtype": None}
    if reason := unsupported_reason(input) or unsupported_option(options):
        return reason
    (input,) = widened(input)
    dims = [] if dim is None else list(dim) if isinstance(dim, tuple | list) else [dim]
    if not all(type(axis) is int for axis in dims):
        return "no kernel for a dim that is not an int"
    rank = max(input.dim(), 1)
    if not all(-rank <= axis < rank for axis in dims):
        raise IndexError(f"sum: dim must be in [{-rank}, {rank - 1}], but is {dim}")
    if len({axis % rank for axis in dims}) < len(dims):
        raise RuntimeError(f"sum: dim must name each dimension at most once, but is {dim}")
    axes = [axis for axis in range(input.dim()) if not dims or axis in dims or axis - rank in dims]
    return sum_over(input, axes, keepdim)
