"""Gives plans our kernels for the stock operators that graphs keep: autograd's sums, copies, casts and fills.

Each function is given the recorder, the fake result of stock's operator, and that operator's arguments. It launches
steps that write the result and returns true, or launches none and returns false. Only `sum` may change a bit.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import FLOATS, MAX_DIMENSIONS
from imbrex._runtime.target import is_gpu, takes_16_bit_floats

aten = torch.ops.aten


class Launcher(Protocol):
    def __call__(self, operator: str, /, **arguments: Any) -> Any: ...

    def constant(self, value: Any, dtype: torch.dtype) -> Tensor: ...


_Lowering = Callable[..., bool]
LOWERINGS: dict[Any, _Lowering] = {}


def _lowers(*operators: Any) -> Callable[[_Lowering], _Lowering]:
    def register(function: _Lowering) -> _Lowering:
        LOWERINGS.update(dict.fromkeys(operators, function))
        return function

    return register


def _are_floats(*tensors: Tensor) -> bool:
    floats = FLOATS if takes_16_bit_floats(tensors[0].device) else FLOATS[:1]
    return all(tensor.dtype in floats and tensor.dim() <= MAX_DIMENSIONS for tensor in tensors)


def _can_copy(input: Tensor, out: Tensor) -> bool:
    is_exact = input.dtype == out.dtype and not (out.is_floating_point() or out.is_complex() or is_gpu(out.device))
    return input.dim() <= out.dim() <= MAX_DIMENSIONS and (is_exact or _are_floats(input, out))


def _operand(run: Launcher, out: Tensor, input: Tensor, other: Any) -> Tensor | None:
    """Returns `other` as a tensor, unless stock would round an operand to a narrower type before it computes."""
    if type(other) in (int, float) and out.dtype == torch.float32 and abs(other) <= torch.finfo(torch.float32).max:
        other = run.constant(other, torch.float32)
    if not isinstance(other, Tensor) or not _are_floats(out, input, other):
        return None
    return other if out.dtype == torch.float32 or input.dtype == other.dtype == out.dtype else None


def _is_in_place_on_other_view(out: Tensor, *inputs: Tensor) -> bool:
    return any(input is not out and input.untyped_storage() is out.untyped_storage() for input in inputs)


@_lowers(aten.add.Tensor, aten.add_.Tensor)
def add(run: Launcher, out: Tensor, input: Tensor, other: Any, alpha: Any = 1) -> bool:
    other = _operand(run, out, input, other) if alpha in (1, -1) else None
    if other is None or _is_in_place_on_other_view(out, other):
        return False
    run("add", input=input, other=other, alpha=float(alpha), out=out)
    return True


@_lowers(aten.sub.Tensor)
def sub(run: Launcher, out: Tensor, input: Tensor, other: Any, alpha: Any = 1) -> bool:
    return add(run, out, input, other, -alpha)


@_lowers(aten.mul.Tensor, aten.mul_.Tensor, aten.mul.Scalar)
def mul(run: Launcher, out: Tensor, input: Tensor, other: Any) -> bool:
    other = _operand(run, out, input, other)
    if other is None or _is_in_place_on_other_view(out, other):
        return False
    run("mul", input=input, other=other, out=out)
    return True


@_lowers(aten.neg.default)
def neg(run: Launcher, out: Tensor, input: Tensor) -> bool:
    return mul(run, out, input, -1)


@_lowers(aten.clone.default, aten.lift_fresh.default, aten.lift_fresh_copy.default, compat.COPY_TO)
def copy(run: Launcher, out: Tensor, input: Tensor, **options: Any) -> bool:
    if not _can_copy(input, out) or _is_in_place_on_other_view(out, input):
        return False
    if input is not out:
        run("copy", input=input, out=out)
    return True


@_lowers(aten.copy_.default)
def copy_in_place(run: Launcher, out: Tensor, target: Tensor, source: Tensor, non_blocking: bool = False) -> bool:
    return copy(run, out, source)


def _fill(run: Launcher, out: Tensor, value: Any) -> bool:
    return type(value) in (bool, int, float) and copy(run, out, run.constant(value, out.dtype))


@_lowers(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero_.default)
def zeros(run: Launcher, out: Tensor, *args: Any, **options: Any) -> bool:
    return _fill(run, out, 0)


@_lowers(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def ones(run: Launcher, out: Tensor, *args: Any, **options: Any) -> bool:
    return _fill(run, out, 1)


@_lowers(
    aten.full.default, aten.full_like.default, aten.new_full.default, aten.fill_.Scalar, aten.scalar_tensor.default
)
def full(run: Launcher, out: Tensor, *args: Any, **options: Any) -> bool:
    return _fill(run, out, args[-1])


@_lowers(
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.empty_strided.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
)
def empty(run: Launcher, out: Tensor, *args: Any, **options: Any) -> bool:
    return True


@_lowers(aten.cat.default)
def cat(run: Launcher, out: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> bool:
    if not all(part.dim() == out.dim() and _can_copy(part, out) for part in tensors):
        return False
    start = 0
    for part in tensors:
        run("copy", input=part, out=out.as_strided(part.shape, out.stride(), start * out.stride(dim)))
        start = start + part.shape[dim]
    return True


@_lowers(aten.stack.default)
def stack(run: Launcher, out: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> bool:
    return cat(run, out, [part.unsqueeze(dim) for part in tensors], dim)


@_lowers(aten.select_backward.default)
def select_backward(run: Launcher, out: Tensor, dout: Tensor, sizes: Any, dim: int, index: Any) -> bool:
    return _are_floats(out) and _fill(run, out, 0) and copy(run, out.select(dim, index), dout)


@_lowers(aten.slice_backward.default)
def slice_backward(run: Launcher, out: Tensor, dout: Tensor, sizes: Any, *where: Any) -> bool:
    return _are_floats(out) and _fill(run, out, 0) and copy(run, aten.slice.Tensor(out, *where), dout)


@_lowers(aten.sum.dim_IntList, aten.sum.default)
def sum_over(run: Launcher, out: Tensor, input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> bool:
    if not _are_floats(out, input) or out.dtype != input.dtype or input.dim() == 0:
        return False
    for axis in () if keepdim else sorted(axis % input.dim() for axis in dim or range(input.dim())):
        out = out.unsqueeze(axis)
    run("sum", input=input, out=out)
    return True
