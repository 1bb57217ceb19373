"""Makes room for new tokens in one layer of a KV cache, and leaves that layer as its own `update` would have.

A step first opens the slot, which gives the keys and values that attention has to see, with the new positions still
unwritten. The graph writes those. Only `commit` then lets the layer know of them, so a step that fails leaves no mark.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import FLOATS
from imbrex._graph.kv_cache import has_own_update
from imbrex._runtime.native import native

_LEAST_SPARE_TOKENS = 64


# It has the keys and the values. If more positions follow the new ones, the third is the keys up to the last of those.
Opened = tuple[Tensor, Tensor, Tensor | None]


class Slot:
    """Stands for one layer. `has_whole_past` says whether the layer's length is that of the keys that it holds."""

    has_whole_past = True

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def open(self, count: int) -> Opened | None:
        """Returns the tensors for a step of `count` tokens, or None if only the layer itself can take them."""
        raise NotImplementedError

    def commit(self, opened: Opened, count: int) -> None:
        raise NotImplementedError


def _are_usual(keys: Any, values: Any) -> bool:
    if not (type(keys) is type(values) is Tensor and native.are_plain((keys, values))):
        return False
    are_floats = keys.dtype in FLOATS and values.dtype in FLOATS
    return are_floats and keys.dim() == values.dim() == 4 and keys.shape[:3] == values.shape[:3] and keys.numel() > 0


class _Buffer:
    """Holds a copy of keys or values, with zeros for further tokens. A saved cache would show any old memory there."""

    def __init__(self, states: Tensor, capacity: int) -> None:
        self._batch, self._heads, length, self._features = states.shape
        self._whole = states.new_empty((self._batch, self._heads, capacity, self._features))
        self._whole[:, :, :length] = states
        self._whole[:, :, length:] = 0
        self._strides, self._storage = self._whole.stride(), self._whole.untyped_storage()
        self.users = compat.storage_users(self._storage)

    def part(self, start: int, end: int) -> Tensor:
        sizes = self._batch, self._heads, end - start, self._features
        return compat.alias_of(self._whole, sizes, self._strides, start * self._features)


class _GrowingSlot(Slot):
    """Serves the default layer, which would copy all its tokens for each new one. It gets views of larger buffers.

    Stock's layer makes new tensors at each step, so no edit of an old one reaches the new. That stays so, because the
    tokens move to new buffers whenever anyone else holds a view of the old.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._keys: Tensor | None = None  # The layer was last given this and the next.
        self._values: Tensor | None = None
        self._start = self._end = self._capacity = self._own_holders = 0

    def _holders(self) -> int:
        of_views = sys.getrefcount(self._keys) + sys.getrefcount(self._values)
        return of_views + self._of_keys.users() + self._of_values.users()

    def _give(self, keys: Tensor, values: Tensor) -> None:
        self.layer.keys = self._keys = keys
        self.layer.values = self._values = values

    def _move(self, count: int) -> bool:
        layer = self.layer
        if not (layer.is_initialized and _are_usual(layer.keys, layer.values)):
            return False
        length = layer.keys.shape[2]
        capacity = length + count + max(_LEAST_SPARE_TOKENS, length // 4)
        self._keys = None  # The slot is unusable if it is interrupted now.
        self._of_keys, self._of_values = _Buffer(layer.keys, capacity), _Buffer(layer.values, capacity)
        self._start, self._end, self._capacity = 0, length, capacity
        self._give(self._of_keys.part(0, length), self._of_values.part(0, length))
        self._own_holders = self._holders()
        return True

    def open(self, count: int) -> Opened | None:
        # One position stays spare. A view of all would be contiguous, and so would need a graph of its own.
        has_room = self._end + count < self._capacity and self._keys is not None
        is_ours = has_room and self.layer.keys is self._keys and self.layer.values is self._values
        if not (is_ours and self._holders() == self._own_holders) and not self._move(count):
            return None
        start, end = self._start, self._end + count
        return self._of_keys.part(start, end), self._of_values.part(start, end), None

    def commit(self, opened: Opened, count: int) -> None:
        self._end += count
        self.layer.keys, self.layer.values, _ = self._keys, self._values, _ = opened


class _SlidingSlot(_GrowingSlot):
    """Serves a layer that keeps one token less than its window. Its views move along the buffers."""

    has_whole_past = False

    def open(self, count: int) -> Opened | None:
        is_usual = self.layer.sliding_window > 1 and not getattr(self.layer, "record_past", False)
        return super().open(count) if is_usual else None

    def commit(self, opened: Opened, count: int) -> None:
        self.layer.cumulative_length += count
        end = self._end = self._end + count
        start = self._start = max(self._start, end - self.layer.sliding_window + 1)
        self._give(self._of_keys.part(start, end), self._of_values.part(start, end))


class _StaticSlot(Slot):
    """Serves a layer that has its full size from the start, and counts its tokens in a tensor."""

    def _is_writable(self) -> bool:
        layer = self.layer
        if not (layer.is_initialized and type(getattr(layer, "cumulative_length", None)) is Tensor):
            return False
        return _are_usual(layer.keys, layer.values) and (
            torch.is_inference_mode_enabled() or not layer.keys.is_inference()
        )

    def open(self, count: int) -> Opened | None:
        if not self._is_writable():
            return None
        keys, start = self.layer.keys, int(self.layer.cumulative_length)
        batch, heads, length, features = keys.shape
        if not 0 <= start <= length - count:
            return None
        # The layer's own tensors carry a mark that would fix their sizes in a graph.
        filled = compat.alias_of(keys, (batch, heads, start + count, features), keys.stride(), 0)
        return keys.detach(), self.layer.values.detach(), filled

    def commit(self, opened: Opened, count: int) -> None:
        self.layer.cumulative_length.add_(count)
        torch.autograd.graph.increment_version((self.layer.keys, self.layer.values))


class _StaticSlidingSlot(_StaticSlot):
    """Serves a static layer that, once it is full, drops its oldest token for each new one."""

    has_whole_past = False

    def _is_full(self) -> bool:
        return bool(self.layer.cumulative_length_int >= self.layer.max_cache_len)

    def open(self, count: int) -> Opened | None:
        if not (hasattr(self.layer, "cumulative_length_int") and self._is_writable()):
            return None
        if not self._is_full():
            return super().open(count)
        if count > 1:
            return None
        keys = self.layer.keys.roll(-1, 2)
        return keys, self.layer.values.roll(-1, 2), keys.detach()

    def commit(self, opened: Opened, count: int) -> None:
        if self._is_full():
            self.layer.keys.copy_(opened[0])
            self.layer.values.copy_(opened[1])
        else:
            super().commit(opened, count)
        self.layer.cumulative_length_int += count


_SLOTS = {
    "DynamicLayer": _GrowingSlot,
    "DynamicSlidingWindowLayer": _SlidingSlot,
    "StaticLayer": _StaticSlot,
    "StaticSlidingWindowLayer": _StaticSlidingSlot,
}


def slot_for(layer: Any, library: Any) -> Slot | None:
    name = type(layer).__name__
    is_known = name in _SLOTS and type(layer) is getattr(library, name, None)
    is_usual = is_known and has_own_update(type(layer), library) and "update" not in vars(layer)
    return _SLOTS[name](layer) if is_usual else None
