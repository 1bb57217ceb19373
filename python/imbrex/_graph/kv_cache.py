"""Lets one graph serve every layer of a model that fills a KV cache of Transformers', as models do even in training.

Dynamo would tie a graph to the layer's own place in the cache. But while that place is empty, the cache only keeps what
it is given and hands it back. So the block is traced with a stand-in that does just this, and that notes each use.
Afterwards the real cache confirms the answers, and gets the writes.
A block that asks the stand-in for anything else is not traced here. `decoding/` takes those that read the cache.
"""

import sys
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._eager.options import KEY
from imbrex._graph.cache_gradients import guard_cached

_SELF, _CROSS, _FLAGS = "self_attention_cache", "cross_attention_cache", "is_updated"
_ATTRIBUTES = {"layers", "layer_class_to_replicate", "offloading"}
PAIR_ATTRIBUTES = {_SELF, _CROSS, _FLAGS}
MARKS = {"_is_user_defined"}  # `generate` leaves these on a cache, for its own use.

LIBRARY = "transformers.cache_utils"
READS_CACHE = "it reads a KV cache"
UNUSUAL_USE = "it uses its KV cache in an unusual way"

Place = int | str  # It is that of a positional argument, or the name of a keyword.

_UPDATE, _LENGTH, _FLAG, _IS_FLAGGED = "update", "length", "flag", "is flagged"
Use = tuple[Any, ...]  # It has one of those actions, the part of the cache, the layer's index, and any values.
REFUSED: Use = "refused", "", -1


def refuse(uses: list[Use]) -> NoReturn:
    """Ends the tracing of a block. The note is for one that catches the error: no real cache confirms it."""
    uses.append(REFUSED)
    raise NotImplementedError(UNUSUAL_USE)


class _Flags:
    """Stands for the record of which layers have cached their cross-attention."""

    def __init__(self, uses: list[Use]) -> None:
        self.uses, self.was_set = uses, False

    def get(self, index: int, default: None = None) -> bool:
        if self.was_set:
            refuse(self.uses)
        self.uses.append((_IS_FLAGGED, _FLAGS, index))
        return False

    def __setitem__(self, index: int, value: bool) -> None:
        self.uses.append((_FLAG, _FLAGS, index, value))
        self.was_set = True


def has_own_update(kind: Any, library: Any) -> bool:
    """Says whether a class of cache or layer still has the library's `update`. Programs replace it to compress keys."""
    return getattr(kind.update, "__globals__", None) is vars(library)


@cache
def _classes(library: Any) -> Any:
    """Returns the stand-ins. They derive from the library's classes, since models ask which kind a cache is."""

    class Plain(library.DynamicCache):  # type: ignore[misc]
        offloading = False

        def __init__(self, uses: list[Use], part: str = "") -> None:
            self.uses, self.part = uses, part
            self.lengths: list[int] = []

        @property
        def layers(self) -> Any:
            refuse(self.uses)

        def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
            keys, values = (each.clone(memory_format=torch.contiguous_format) for each in (key_states, value_states))
            self.uses.append((_UPDATE, self.part, layer_idx, keys, values))
            self.lengths.append(keys.shape[-2])
            return keys, values

        def get_seq_length(self, layer_idx: int = 0) -> int:
            if len(self.lengths) > 1:
                refuse(self.uses)
            # PyTorch 2.11 cannot trace `bool` of a list.
            self.uses.append((_LENGTH, self.part, layer_idx, len(self.lengths) > 0))
            return sum(self.lengths)

    class Pair(library.EncoderDecoderCache):  # type: ignore[misc]
        part_class = Plain

        def __init__(self, uses: list[Use]) -> None:
            self.self_attention_cache = type(self).part_class(uses, _SELF)
            self.cross_attention_cache = type(self).part_class(uses, _CROSS)
            self.is_updated = _Flags(uses)

    return SimpleNamespace(
        stand_ins={library.DynamicCache: Plain, library.EncoderDecoderCache: Pair},
        plain=library.DynamicCache,
        layers=(layers := {library.DynamicLayer, library.DynamicSlidingWindowLayer}),
        updates={kind.update for kind in (library.DynamicCache, *layers) if has_own_update(kind, library)},
    )


def call_with_stand_in(
    block: nn.Module, args: Any, kwargs: dict[str, Any], place: Place, stand_in: type, *held: Any
) -> Any:
    """Calls a block with a stand-in at this place among its arguments. Returns its result and the uses."""
    uses: list[Use] = []
    given = stand_in(uses, *held)
    names = None if torch.compiler.is_dynamo_compiling() else set(vars(given))
    if isinstance(place, str):
        result = block.forward(*args, **{**kwargs, place: given})
    else:
        result = block.forward(*args[:place], given, *args[place + 1 :], **kwargs)
    if names is not None and (names != set(vars(given)) or any(each is given for each in compat.tree_leaves(result))):
        raise NotImplementedError("it adds to its KV cache's attributes, or returns the cache")
    return result, uses


def side_results_of(run_trace: Callable[[Callable[..., Any]], Any], count: int) -> set[int]:
    """Returns the places of a graph's results that go into the cache. `run_trace` runs `call_with_stand_in`'s trace."""
    stand_ins = [object() for _ in range(count)]
    _, uses = run_trace(lambda *inputs: stand_ins)
    return {place for place, stand_in in enumerate(stand_ins) if any(each is stand_in for use in uses for each in use)}


class Filling(NamedTuple):
    """A call of a block that is given a cache."""

    cache: Any
    arguments: tuple[Any, ...]  # These are for `call_with_stand_in`.
    classes: Any

    def apply(self, uses: list[Use]) -> bool:
        """Makes the writes, unless the real cache would have given another answer than the stand-in did."""
        parts, filled = {**self.cache.__dict__, "": self.cache}, set[tuple[str, int]]()
        for action, part, index, *values in uses:
            if action == _IS_FLAGGED:
                is_right = not parts[_FLAGS].get(index)
            elif action == _LENGTH and values[0]:
                is_right = (part, index) in filled
            else:
                is_right = action == _FLAG or ((part, index) not in filled and self._is_empty(parts[part], index))
            if not is_right:
                return False
            filled |= {(part, index)} if action == _UPDATE else set()
        cached, node = list[Tensor](), None
        for action, part, index, *values in uses:
            if action == _UPDATE:
                cached += parts[part].update(*values, index)
                node = values[0].grad_fn or values[1].grad_fn or node
            elif action == _FLAG:
                (parts[_FLAGS][index],) = values
        if node is not None:
            guard_cached(cached, node)
        return True

    def _is_empty(self, part: Any, index: int) -> bool:
        if type(index) is not int or index < 0:
            return False
        kind, updates = part.layer_class_to_replicate, self.classes.updates
        for layer in part.layers[index : index + 1]:
            kind = type(layer)
            if kind not in self.classes.layers or layer.is_initialized or "update" in layer.__dict__:
                return False
        return kind in self.classes.layers and kind.update in updates and type(part).update in updates


def find_cache(args: Any, kwargs: dict[str, Any]) -> list[tuple[Place, Any]]:
    """Returns the caches among a call's arguments, with their places."""
    if LIBRARY not in sys.modules:
        return []
    base = sys.modules[LIBRARY].Cache
    given: tuple[tuple[Place, Any], ...] = (*enumerate(args), *kwargs.items())
    return [item for item in given if base in type(item[1]).__mro__]


def without_cache(args: Any, kwargs: dict[str, Any], place: Place) -> tuple[Any, dict[str, Any]]:
    """Puts None in the cache's place, so that Dynamo never sees the real one."""
    if isinstance(place, str):
        return args, {**kwargs, place: None}
    return (*args[:place], None, *args[place + 1 :]), kwargs


def has_usual_attributes(part: Any) -> bool:
    return {*part.__dict__} - MARKS == _ATTRIBUTES and not part.offloading


def find_filling(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Filling | str | None:
    """Returns the call with a stand-in, or why there can be none, or None if the block is given no cache."""
    if not (found := find_cache(args, kwargs)):
        return None
    classes = _classes(sys.modules[LIBRARY])
    place, kv_cache = found[0]
    if found[1:] or type(kv_cache) not in classes.stand_ins:
        return f"it is given a {type(kv_cache).__name__}"
    is_plain = type(kv_cache) is classes.plain
    if not is_plain and {*kv_cache.__dict__} - MARKS != PAIR_ATTRIBUTES:
        return "its KV cache is of an unusual kind"
    parts = [kv_cache] if is_plain else [kv_cache.self_attention_cache, kv_cache.cross_attention_cache]
    for part in parts:
        if type(part) is not classes.plain or not has_usual_attributes(part):
            return "its KV cache is of an unusual kind"
    # The first layer holds nothing, or only what an earlier block made of this call's tokens. `Filling.apply` checks.
    for layer in parts[0].layers[:1]:
        if type(layer) in classes.layers and layer.is_initialized:
            with compat.without_overrides():
                cached = (layer.cumulative_length,) if layer.is_sliding else layer.keys.shape[2:3]
                is_of_this_call = args and type(args[0]) is Tensor and cached == args[0].shape[1:2]
            if not is_of_this_call or not (block.__dict__[KEY].place or torch.is_grad_enabled()):
                return READS_CACHE
    stand_in = classes.stand_ins[type(kv_cache)]
    return Filling(kv_cache, (block, *without_cache(args, kwargs, place), place, stand_in), classes)
