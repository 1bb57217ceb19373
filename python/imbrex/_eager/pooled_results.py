"""Gives stock's large element-wise calls memory from the pool, inside other libraries' autograd.Functions.

A chunked loss makes dozens of passes over its logits, and the page faults of each fresh result cost more than the pass.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from imbrex._dispatch.eligibility import FLOATS, can_bypass_dispatcher
from imbrex._dispatch.strides import broadcast
from imbrex._runtime import pool

_LEAST_ELEMENTS = 1 << 22  # From about this size, the C library maps fresh memory for each result.


def _writing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda out, *args: function(*args, out=out)


_COMPARISONS = {
    call: _writing(getattr(torch, name))
    for name in ("eq", "ne", "lt", "le", "gt", "ge")
    for call in (getattr(torch, name), getattr(Tensor, name), getattr(Tensor, f"__{name}__"))
}
_OF_FLAGS = _COMPARISONS | {Tensor.__invert__: _writing(torch.bitwise_not)}

# Each takes the result's memory and then stock's arguments.
WITH_MEMORY: dict[Any, Callable[..., Tensor]] = {
    **_OF_FLAGS,
    **{
        call: _writing(getattr(torch, name))
        for name in ("exp", "neg", "tanh", "sub", "div", "where")
        for call in (getattr(torch, name), *[getattr(Tensor, name)] * (name != "where"))
    },
    Tensor.float: Tensor.copy_,
    Tensor.masked_fill: lambda out, x, mask, value: torch.where(
        mask, torch.as_tensor(value, dtype=x.dtype), x, out=out
    ),
    torch.zeros_like: lambda out, x: out.zero_(),
}
_ARGUMENTS = {Tensor.masked_fill: 3, torch.where: 3, torch.sub: 2, Tensor.sub: 2, torch.div: 2, Tensor.div: 2}


def _call_with_pooled_flags(func: Any, args: Any) -> Any:
    """Runs a comparison of two contiguous tensors, which may be a row and a column, or the negation of a mask."""
    is_comparison = func in _COMPARISONS
    if (
        len(args) != 1 + is_comparison
        or not all(isinstance(arg, Tensor) for arg in args)
        or not can_bypass_dispatcher(args)
    ):
        return func(*args)
    shape = broadcast(args[0].shape, args[-1].shape)
    gives_flags = is_comparison or args[0].dtype == torch.bool
    if math.prod(shape) < _LEAST_ELEMENTS or not gives_flags or not all(arg.is_contiguous() for arg in args):
        return func(*args)
    return WITH_MEMORY[func](pool.empty(shape, None, torch.bool), *args)


def _pooled_buffer(*args: Any, **kwargs: Any) -> Tensor:
    """Does `torch.empty` of a tuple of sizes, with its type and its device named."""
    shape = args[0] if len(args) == 1 and isinstance(args[0], tuple) else ()
    is_plain = kwargs.keys() == {"dtype", "device"} and str(kwargs["device"]) == "cpu" and kwargs["dtype"] in FLOATS
    is_large = all(type(size) is int and size > 0 for size in shape) and math.prod(shape) >= _LEAST_ELEMENTS
    if is_plain and is_large and can_bypass_dispatcher(()):
        return pool.empty(shape, None, kwargs["dtype"])
    return torch.empty(*args, **kwargs)


def _pooled_conversion(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Does `to` of a contiguous tensor from one type of float to another."""
    dtype: Any = args[0] if len(args) == 1 and not kwargs and isinstance(args[0], torch.dtype) else None
    converts = dtype in FLOATS and x.dtype in FLOATS and dtype != x.dtype and not torch.is_grad_enabled()
    if converts and can_bypass_dispatcher((x,)) and x.numel() >= _LEAST_ELEMENTS and x.is_contiguous():
        return pool.empty(x.shape, None, dtype).copy_(x)
    return x.to(*args, **kwargs)


_WHOLE_CALLS: dict[Any, Callable[..., Any]] = {torch.empty: _pooled_buffer, Tensor.to: _pooled_conversion}
POOLED = {*WITH_MEMORY, *_WHOLE_CALLS}


def call_with_pooled_result(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a call into pooled memory, if its result is plainly contiguous, float32 or bool, and needs no gradient."""
    if func in _WHOLE_CALLS:
        return _WHOLE_CALLS[func](*args, **kwargs)
    if func in _OF_FLAGS and not kwargs and not torch.is_grad_enabled():
        return _call_with_pooled_flags(func, args)
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    largest = max(tensors, key=Tensor.numel, default=None)
    if (
        kwargs
        or func in _OF_FLAGS
        or largest is None
        or largest.numel() < _LEAST_ELEMENTS
        or len(args) != _ARGUMENTS.get(func, 1)
    ):
        return func(*args, **kwargs)
    types = {t.dtype for t in tensors} - {torch.bool} | {type(arg) for arg in args if not isinstance(arg, Tensor)}
    is_float = types - {float} == {torch.bfloat16 if func is Tensor.float else torch.float32}
    fits = all(broadcast(largest.shape, t.shape) == largest.shape and t.stride()[-1:] <= (1,) for t in tensors)
    is_row_major = all(
        t.is_contiguous() or list(t.stride()) == sorted(t.stride(), reverse=True) for t in tensors if t.dim() > 1
    )
    is_masking_others = func is Tensor.masked_fill and args[0].dtype != torch.float32
    if (
        not (is_float and fits and is_row_major and can_bypass_dispatcher(args))
        or is_masking_others
        or torch.is_grad_enabled()
    ):
        return func(*args)
    return WITH_MEMORY[func](pool.empty(largest.shape, None, torch.float32), *args)
