"""Holds what decoding knows of one KV cache, for as long as that lives."""

import sys
import weakref
from typing import Any, Generic, TypeVar

from torch import Tensor

from imbrex._graph.decoding.slots import Slot, slot_for
from imbrex._graph.decoding.stand_ins import stand_in_for
from imbrex._graph.kv_cache import LIBRARY, MARKS, PAIR_ATTRIBUTES, has_own_update, has_usual_attributes

_State = TypeVar("_State")


class ByCache(dict[int, _State], Generic[_State]):
    """Keeps a state under the `id` of each cache, until that is freed. The state must not refer to the cache."""

    def __init__(self) -> None:
        super().__init__()
        self._references: dict[int, Any] = {}

    def add(self, kv_cache: Any, state: _State) -> _State:
        key = id(kv_cache)
        self._references[key] = weakref.ref(kv_cache, lambda _: (self.pop(key), self._references.pop(key)))
        self[key] = state
        return state


def stand_in_of(kv_cache: Any) -> type | None:
    """Returns the class that can stand in for a cache in a graph, or None if the cache is of an unusual kind."""
    library = sys.modules[LIBRARY]
    is_pair = type(kv_cache) is library.EncoderDecoderCache
    if is_pair and vars(kv_cache).keys() - MARKS != PAIR_ATTRIBUTES:
        return None
    parts = [kv_cache.self_attention_cache, kv_cache.cross_attention_cache] if is_pair else [kv_cache]
    for part in parts:
        is_known = type(part) in (library.DynamicCache, library.StaticCache)
        if not (is_known and has_usual_attributes(part) and has_own_update(type(part), library)):
            return None
    kinds: list[Any] = [*map(type, parts), type(kv_cache)]
    return stand_in_for(*kinds) if is_pair else stand_in_for(kinds[0])


class Sequence:
    """Serves the batch of sequences that one cache holds."""

    def __init__(self, kv_cache: Any) -> None:
        self.is_pair = type(kv_cache) is sys.modules[LIBRARY].EncoderDecoderCache
        self._slots: dict[int, Slot | None] = {}
        self.refusals: dict[object, str] = {}  # They say why some kind of call of some block is not traced.

    def slot(self, kv_cache: Any, index: int) -> Slot | None:
        layers = (kv_cache.self_attention_cache if self.is_pair else kv_cache).layers
        if index >= len(layers):
            return None
        if (slot := self._slots.get(index)) is None or slot.layer is not layers[index]:
            slot = self._slots[index] = slot_for(layers[index], sys.modules[LIBRARY])
        return slot

    def cross_states(self, kv_cache: Any, index: int) -> tuple[Tensor, Tensor] | None:
        """Returns a layer's keys and values for cross-attention, if it has them."""
        if not (self.is_pair and kv_cache.is_updated.get(index)):
            return None
        layer = kv_cache.cross_attention_cache.layers[index]
        return layer.keys.detach(), layer.values.detach()  # A static layer's own would fix their sizes in a graph.
