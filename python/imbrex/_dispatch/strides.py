"""Lays out results by stock PyTorch's rules, so that a later `view` works as it would there."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from torch import Tensor

Layout = tuple[Sequence[int], Sequence[int]]  # sizes and strides


def broadcast(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    """Sizes that do not fit are left for the operator to refuse, by name."""
    if len(a) < len(b):
        a, b = b, a
    extra = len(a) - len(b)
    return (*a[:extra], *(y if x == 1 else x for x, y in zip(a[extra:], b, strict=True)))


def without_repeats(tensor: Tensor) -> Tensor:
    """Returns a view with size one along the axes that it broadcasts along."""
    return tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())]


def is_channels_last(tensor: Tensor) -> bool:
    if tensor.dim() not in (4, 5) or tensor.is_contiguous():
        return False
    batch, channel, *space = tensor.stride()
    return all(outer >= inner for outer, inner in pairwise([batch, *space, channel]))


def strides_like(shape: Sequence[int], *models: Tensor, dense_rows: bool = False) -> Sequence[int] | None:
    """Returns dense strides with the axes in the order that `models` have in memory, or None for row-major.

    The first model that orders two axes decides. With `dense_rows`, the last axis stays innermost.
    """
    if all(map(Tensor.is_contiguous, models)):
        return None
    layouts = tuple([(model.shape, model.stride()) for model in models])
    is_symbolic = set(map(type, models)) != {Tensor}
    return (_strides if is_symbolic else _known_strides)(tuple(shape), layouts, dense_rows)


def _strides(shape: tuple[int, ...], layouts: Sequence[Layout], dense_rows: bool) -> tuple[int, ...]:
    rank = len(shape)
    steps = [
        [0] * (rank - len(sizes)) + [0 if n == 1 else s for n, s in zip(sizes, strides, strict=True)]
        for sizes, strides in layouts
    ]

    def order_of(inner: int, outer: int) -> bool | None:
        for step in steps:
            if step[inner] != 0 and step[outer] != 0 and step[inner] != step[outer]:
                return bool(step[inner] < step[outer])
        return None

    inner_first = list(range(rank - 1, -1, -1))
    for start in range(1, rank):
        moving = start
        for place in range(start - 1, 0 if dense_rows else -1, -1):
            in_order = order_of(inner_first[place], inner_first[moving])
            if in_order:
                break
            if in_order is not None:
                inner_first[place], inner_first[moving] = inner_first[moving], inner_first[place]
                moving = place

    strides, stride = [0] * rank, 1
    for axis in inner_first:
        strides[axis] = stride
        stride = stride * shape[axis]
    return tuple(strides)


_known_strides = lru_cache(256)(_strides)
