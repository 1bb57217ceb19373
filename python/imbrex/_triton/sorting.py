"""Stands in for the function behind `tl.sort` and `tl.topk`, and makes one operation of it.

Triton's own unrolls a sorting network into thousands of operations, which take seconds to compile.
"""

from functools import cache
from types import ModuleType
from typing import Any

import triton
import triton.language as tl
from triton.language import core, standard

SYMBOL = "imbrex_sort_"  # The count of smallest elements that are wanted follows.
_integer_type = triton.constexpr_function(core.get_int_dtype)


@core.builtin  # type: ignore[untyped-decorator]
def _smallest_first(keys: Any, count: Any, _semantic: Any = None) -> Any:
    """Marks the sort as an external function. An impure one is not moved as if it were element-wise."""
    symbols = {(keys.dtype,): (f"{SYMBOL}{count.value}", keys.dtype)}
    return core.extern_elementwise("", "", [keys], symbols, is_pure=False, _semantic=_semantic)


@triton.jit  # type: ignore[untyped-decorator]
def _ordered_bits(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Turns a number's bits into a signed integer that sorts as the number does, or turns that back."""
    sign: tl.constexpr = dtype.primitive_bitwidth - 1
    if dtype.is_floating():
        bits ^= (bits >> sign) & (2**sign - 1)
    elif dtype.is_int_unsigned():
        bits ^= -(2**sign)
    return bits


@triton.jit  # type: ignore[untyped-decorator]
def _first_in_order(x: tl.tensor, count: tl.constexpr, descending: tl.constexpr) -> tl.tensor:
    axis: tl.constexpr = len(x.shape) - 1
    if count < x.shape[axis]:
        x = x.to(tl.max(x, axis).dtype)  # Triton's own has that type, which is never narrower than 32 bits.
    numbers = x.to(tl.int8) if x.dtype.is_bool() else x
    bits = numbers.to(_integer_type(numbers.dtype.primitive_bitwidth, True), bitcast=True)
    keys = _ordered_bits(bits, numbers.dtype)
    keys = ~_smallest_first(~keys, count) if descending else _smallest_first(keys, count)
    if count < x.shape[axis]:
        keys = tl.gather(keys, tl.full(x.shape[:-1] + [count], 0, tl.int32) + tl.arange(0, count), axis)  # noqa: RUF005
    return _ordered_bits(keys, numbers.dtype).to(numbers.dtype, bitcast=True).to(x.dtype)


@triton.jit  # type: ignore[untyped-decorator]
def sort_impl(
    x: tl.tensor, k: tl.constexpr = None, dim: tl.constexpr = None, descending: tl.constexpr = False
) -> tl.tensor:
    axis: tl.constexpr = len(x.shape) - 1
    count: tl.constexpr = x.shape[axis] if k is None else k
    tl.static_assert((axis if dim is None else dim) == axis, "only the last dimension can be sorted")
    tl.static_assert(count > 0, "topk: k must be greater than 0")
    tl.static_assert(count & (count - 1) == 0, "topk: k must be a power of two")
    tl.static_assert(count <= x.shape[axis], "topk: k must not exceed the size of the selected dimension")
    if count == 1:
        x = tl.max(x, axis, keep_dims=True) if descending else tl.min(x, axis, keep_dims=True)
    else:
        x = _first_in_order(x, count, descending)
    return x


@cache
def module() -> ModuleType:
    """Returns Triton's standard library with our sort in it."""
    ours = ModuleType(standard.__name__)
    vars(ours).update(vars(standard), sort_impl=sort_impl)
    return ours
