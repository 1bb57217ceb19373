"""Gives plans our kernels for the stock operators that graphs keep: autograd's sums, copies, casts and fills.

The last ones do the bookkeeping that sends a few tokens to their experts.

Each function is given the recorder, the fake result of stock's operator, and that operator's arguments. It launches
steps that write the result and returns true, or launches none and returns false. Only `sum` may change a bit.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import FLOATS, MAX_DIMENSIONS
from imbrex._runtime.target import has_cpu_kernels, is_gpu, takes_16_bit_floats

aten = torch.ops.aten
_LONGEST_LIST = 256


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


def _is_short_list(tensor: Any, dtype: torch.dtype = torch.int64) -> bool:
    """A long list is left to stock, which shares it among the threads."""
    is_list = isinstance(tensor, Tensor) and tensor.dim() == 1 and tensor.dtype == dtype
    return is_list and has_cpu_kernels(tensor.device) and bool(tensor.shape[0] <= _LONGEST_LIST)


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
    if out.dtype == torch.float32 and out.dim() == 1 and _is_short_list(input) and out.shape == input.shape:
        run("indices_to_float", input=input, out=out)
        return True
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


@_lowers(aten.sort.default, aten.sort.stable)
def sort(
    run: Launcher, out: Sequence[Tensor], input: Tensor, dim: int = -1, descending: bool = False, stable: Any = None
) -> bool:
    if descending or not _is_short_list(input):
        return False
    run("sort_indices", input=input, stable=bool(stable), out=out[0], order=out[1])
    return True


@_lowers(aten.floor_divide.default)
def floor_divide(run: Launcher, out: Tensor, input: Tensor, other: Any) -> bool:
    if type(other) is not int or other <= 0 or not _is_short_list(input):
        return False
    run("floor_divide_indices", input=input, divisor=other, out=out)
    return True


@_lowers(aten.histc.default)
def histc(run: Launcher, out: Tensor, input: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> bool:
    """Whole limits within a float's digits leave no doubt about how stock rounds them."""
    has_limits = type(min) is type(max) is int and -(1 << 23) <= min < max <= 1 << 23
    if not has_limits or not _is_short_list(input, torch.float32):
        return False
    run("histogram", input=input, low=min, high=max, out=out)
    return True


@_lowers(aten.cumsum.default)
def cumsum(run: Launcher, out: Tensor, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> bool:
    if out.dtype != torch.int32 or not _is_short_list(input, torch.float32):
        return False
    run("accumulate_counts", input=input, out=out)
    return True


@_lowers(aten.index.Tensor)
def index(run: Launcher, out: Tensor, input: Tensor, indices: Sequence[Tensor | None]) -> bool:
    if len(indices) != 1 or not _can_copy(input, out) or not _is_short_list(indices[0]):
        return False
    run("index_rows", input=input, indices=indices[0], out=out)
    return True


@_lowers(aten.index_copy_.default)
def index_copy(run: Launcher, out: Tensor, target: Tensor, dim: int, index: Tensor, source: Tensor) -> bool:
    fits = dim == 0 and source.dim() == out.dim() > 0 and _can_copy(source, out)
    if not fits or _is_in_place_on_other_view(out, index, source) or source is out or not _is_short_list(index):
        return False
    run("index_copy_rows", input=source, indices=index, out=out)
    return True
