"""Lets one graph serve every layer that reads a KV cache.

The block is traced with a stand-in that holds one layer's tensors, whatever index it is asked for, and that notes each
index. Afterwards those have to be the index of that layer. A block that asks for anything else is not traced.
"""

from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from imbrex._graph.kv_cache import Use, refuse
from imbrex._ops import write_cache  # noqa: F401  # It registers the operator.

UPDATE, LENGTH, READ = "update", "length", "read"  # A use is one of these actions, and last an index.


def _fits(cached: Tensor, states: Tensor, tokens: Tensor) -> bool:
    """Stock would promote another type. More positions than the block has tokens would overwrite old ones."""
    batch, heads, _, features = cached.shape
    return states.dtype == cached.dtype and states.shape == (batch, heads, tokens.shape[1], features)


class _Layer:
    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = keys, values


class _CrossLayers:
    """Stands for the layers of cross-attention, whose keys and values the first step has computed."""

    def __init__(self, uses: list[Use], states: tuple[Tensor, Tensor] | None) -> None:
        self.uses, self.states = uses, states

    def __getitem__(self, index: int) -> _Layer:
        if self.states is None:
            refuse(self.uses)
        self.uses.append((READ, index))
        return _Layer(*self.states)


class _Flags(_CrossLayers):
    """Stands for the record of which layers have those."""

    def get(self, index: int, default: None = None) -> bool:
        self.uses.append((READ, index))
        return self.states is not None

    def __getitem__(self, index: int) -> Any:
        return super().__getitem__(index) is not None

    def __setitem__(self, index: int, value: bool) -> None:
        if value is not self[index]:
            refuse(self.uses)


def _plain_class(base: type) -> type:
    class Plain(base):  # type: ignore[misc]
        offloading = False

        def __init__(self, uses: list[Use], tokens: Tensor, opened: tuple[Any, ...], cross: None = None) -> None:
            self.uses, self.tokens, self.opened, self.is_written = uses, tokens, opened, False
            self.counter: Tensor | None = None  # A static layer gives its length as a tensor, which it then changes.

        def __bool__(self) -> bool:
            return True

        @property
        def layers(self) -> Any:
            refuse(self.uses)

        def end(self) -> int:
            keys, _, filled = self.opened
            return (keys if filled is None else filled).shape[2]  # type: ignore[no-any-return]

        def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
            keys, values = self.opened[:2]
            if self.is_written or not (
                _fits(keys, key_states, self.tokens) and _fits(values, value_states, self.tokens)
            ):
                refuse(self.uses)
            self.uses.append((UPDATE, layer_idx))
            self.is_written = True
            if self.counter is not None:
                self.counter.add_(self.tokens.shape[1])
            torch.ops.imbrex.write_cache_.default(keys, key_states, self.end())
            torch.ops.imbrex.write_cache_.default(values, value_states, self.end())
            return keys, values

        def get_seq_length(self, layer_idx: int = 0) -> int | Tensor:
            self.uses.append((LENGTH, layer_idx))
            length = self.end() if self.is_written else self.end() - self.tokens.shape[1]
            if self.opened[2] is not None and self.counter is None:
                self.counter = torch.full((), length, dtype=torch.int64, device=self.tokens.device)
            return length if self.counter is None else self.counter

    return Plain


def _cross_class(base: type) -> type:
    class Cross(base):  # type: ignore[misc]
        def __init__(self, uses: list[Use], states: tuple[Tensor, Tensor] | None) -> None:
            self.uses, self.layers = uses, _CrossLayers(uses, states)

        def __bool__(self) -> bool:
            return True

        def update(self, *_: Any, **__: Any) -> Any:
            refuse(self.uses)

    return Cross


def _pair_class(base: type, parts: SimpleNamespace) -> type:
    class Pair(base):  # type: ignore[misc]
        plain_class, cross_class = parts.plain, parts.cross

        def __init__(self, uses: list[Use], tokens: Tensor, opened: tuple[Any, ...], cross: Any) -> None:
            self.self_attention_cache = type(self).plain_class(uses, tokens, opened)
            self.cross_attention_cache = type(self).cross_class(uses, cross)
            self.is_updated = _Flags(uses, cross)

        def __bool__(self) -> bool:
            return True

    return Pair


@cache
def stand_in_for(own: type, cross: type | None = None, pair: type | None = None) -> type:
    """Returns a class that derives from the cache's `own`, or from `pair` if that holds it beside one of `cross`.

    Models ask which kind a cache is.
    """
    if pair is None or cross is None:
        return _plain_class(own)
    return _pair_class(pair, SimpleNamespace(plain=stand_in_for(own), cross=_cross_class(cross)))
