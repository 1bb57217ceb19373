"""Rules for the calls that move elements and compute nothing. Where such a call gives a view, no rule is asked."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from imbrex._padding.flow import Flow, Marks
from imbrex._padding.marks import DIFFERS, Read, no_marks


def described(flow: Flow, *_: Any, **__: Any) -> Marks:
    """The call takes only a tensor's shape, type or device, as `zeros_like` does."""
    return no_marks(0)


def viewed(flow: Flow, input: Tensor, *args: Any, **options: Any) -> Marks:
    """The call always gives views, unless the input is a subclass that makes them in its own way."""
    flow.require_exact(args, options)
    marks = flow.marks(input)
    return lambda result: (marks & DIFFERS).amax()


def converted(flow: Flow, input: Tensor, *_: Any, **__: Any) -> Marks:
    marks = flow.marks(input)
    return lambda result: marks if result.is_floating_point() else marks & DIFFERS


def _reshaped(marks: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """Reshapes marks without spelling them out along the last axes, which they are usually constant along."""
    constant = len(old)
    while constant and marks.shape[constant - 1] == 1:
        constant -= 1
    for kept in range(constant, len(old) + 1):
        for cut in range(len(new) + 1):
            if math.prod(old[:kept]) == math.prod(new[:cut]):
                leading = marks.reshape(marks.shape[:kept]).expand(*old[:kept]) if kept else marks
                return leading.reshape((*new[:cut], *[1] * (len(new) - cut)))
    return (marks & DIFFERS).amax()  # It was viewed as another type.


def reshaped(flow: Flow, input: Tensor, *args: Any, **options: Any) -> Marks:
    flow.require_exact(args, options)
    marks = flow.marks(input)
    return lambda result: _reshaped(marks, input.shape, result.shape)


def reshaped_as(flow: Flow, input: Tensor, other: Tensor) -> Marks:
    return reshaped(flow, input)


def _real_index(flow: Flow, index: Any) -> tuple[Any, ...]:
    def real(part: Any) -> Any:
        if not isinstance(part, Tensor):
            flow.require_exact(part)
            return part
        if (values := flow.values(part)) is None:
            raise Read
        return values.expand(part.shape)

    return tuple(map(real, index if isinstance(index, tuple) else (index,)))


def _spelled_out(marks: Tensor, input: Tensor, index: tuple[Any, ...]) -> Tensor:
    """Expands marks so that they can be indexed, but not along a last axis that the index takes whole."""
    ranks = [
        part.dim() if isinstance(part, Tensor) and part.dtype == torch.bool else part is not None for part in index
    ]
    is_plain = all(part is None or isinstance(part, int | slice | Tensor) for part in index)
    is_whole = isinstance(index[-1], slice) and index[-1] == slice(None) if index else True
    keeps_rows = (is_plain and sum(ranks) < input.dim()) or is_whole
    return marks.expand(*input.shape[:-1], marks.shape[-1]) if keeps_rows and input.dim() else marks.expand(input.shape)


def indexed(flow: Flow, input: Tensor, index: Any) -> Marks:
    marks, parts = flow.marks(input), _real_index(flow, index)
    return lambda result: _spelled_out(marks, input, parts)[parts]


def assigned(flow: Flow, input: Tensor, index: Any, value: Any) -> Marks:
    parts = _real_index(flow, index)
    marks = flow.marks(input).expand(input.shape).clone()
    flow.require_exact([] if isinstance(value, Tensor) else value)
    marks[parts] = flow.marks(value)
    return marks


def selected(flow: Flow, input: Tensor, dim: int, index: Tensor) -> Marks:
    return indexed(flow, input, (*[slice(None)] * (dim % input.dim()), index.view(-1) if not index.dim() else index))


def gathered(flow: Flow, input: Tensor, dim: int, index: Tensor, **_: Any) -> Marks:
    marks = flow.marks(input)
    if marks.shape[dim] > 1 and (values := flow.values(index)) is not None:
        return marks.expand(input.shape).gather(dim, values.expand(index.shape))
    marks = (marks & DIFFERS).amax(dim, keepdim=True)
    return marks[tuple(slice(size) for size in index.shape)] | flow.marks(index) & DIFFERS


def _joined(parts: list[Tensor], sizes: list[int], dim: int) -> Tensor:
    shape = [max(each) for each in zip(*(part.shape for part in parts), strict=True)]
    return torch.cat([p.expand(*shape[:dim], n, *shape[dim + 1 :]) for p, n in zip(parts, sizes, strict=True)], dim)


def concatenated(flow: Flow, tensors: Sequence[Tensor], dim: int = 0) -> Marks:
    tensors = [tensor for tensor in tensors if tensor.numel()]
    return _joined([flow.marks(t) for t in tensors], [t.shape[dim] for t in tensors], dim % tensors[0].dim())


def stacked(flow: Flow, tensors: Sequence[Tensor], dim: int = 0) -> Marks:
    return _joined([flow.marks(t).unsqueeze(dim) for t in tensors], [1] * len(tensors), dim % (tensors[0].dim() + 1))


def unbound(flow: Flow, input: Tensor, dim: int = 0) -> Marks:
    marks = iter(flow.marks(input).expand(input.shape).unbind(dim))
    return lambda result: next(marks)


def repeated(flow: Flow, input: Tensor, repeats: Any, dim: int, **_: Any) -> Marks:
    flow.require_exact(repeats)
    marks = flow.marks(input)
    return marks if marks.shape[dim] == 1 else marks.repeat_interleave(int(repeats), dim)


VIEWING = viewed, reshaped, indexed  # Unless it is given a second tensor, a call with such a rule acts like a view.
