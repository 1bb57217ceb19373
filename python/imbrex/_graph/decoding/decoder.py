"""Runs one model's blocks that read a KV cache through their graphs."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._eager.options import KEY, ModelState
from imbrex._graph.block_call import BlockCall
from imbrex._graph.compiler import BlockCompiler, Untraced
from imbrex._graph.decoding.sequence import ByCache, Sequence, stand_in_of
from imbrex._graph.decoding.slots import Opened, Slot
from imbrex._graph.decoding.stand_ins import LENGTH, UPDATE
from imbrex._graph.kv_cache import READS_CACHE, Place, call_with_stand_in, find_cache, without_cache
from imbrex._graph.shortcuts import shortcuts_of
from imbrex._runtime.calls import tensors_in
from imbrex._runtime.modes import announce_read


class _Step(NamedTuple):
    """Describes a block's call once its slot is open."""

    kv_cache: Any
    layer: int
    slot: Slot
    tokens: Tensor
    opened: Opened
    cross: tuple[Tensor, Tensor] | None


def _tokens_of(args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    first = args[0] if args else next(iter(kwargs.values()))
    return first if type(first) is Tensor and first.dim() == 3 and first.numel() > 0 else None


def _changing_axes(call: BlockCall, step: _Step) -> list[tuple[Tensor, int]]:
    """Guesses the axes of the batch and of the lengths: of the new tokens, of the cache, and of an encoder's output."""
    cached = tensors_in((step.opened, step.cross))
    sizes = {*step.tokens.shape[:2], *(tensor.shape[2] for tensor in cached)}
    axes = [(tensor, axis) for tensor in cached for axis in (0, 2)]
    for tensor in tensors_in((call.args, call.kwargs)):
        axes += [(tensor, axis) for axis in range(2 if tensor.dim() == 3 else tensor.dim()) if type(tensor) is Tensor]
    return [(tensor, axis) for tensor, axis in axes if tensor.shape[axis] in sizes and tensor.shape[axis] > 1]


class Decoder:
    def __init__(self, model: ModelState) -> None:
        self._model = model
        self._compilers: dict[type, BlockCompiler] = {}
        self._indices: dict[int, int] = {}  # Each block has written this layer. Its place in its list is the guess.
        self._sequences: ByCache[Sequence] = ByCache()
        self._place: Place = 0  # The cache last came there among a block's arguments.

    def run(self, call: BlockCall, is_asked: bool) -> Any:
        """Returns the block's result, or raises Untraced. It traces the call if no graph fits."""
        block, ((place, kv_cache), *others) = call.block, find_cache(call.args, call.kwargs)
        if others or call.is_in_function or not compat.CAN_EXTEND_CACHES or not (stand_in := stand_in_of(kv_cache)):
            raise Untraced(f"it reads a {type(kv_cache).__name__} that is of an unusual kind, or in a checkpoint")
        announce_read("decoding", (call.args, call.kwargs))
        sequence = self._sequences.get(id(kv_cache)) or self._sequences.add(kv_cache, Sequence(kv_cache))
        index = self._indices.get(id(block), block.__dict__[KEY].place)
        with compat.without_overrides():
            if (tokens := _tokens_of(call.args, call.kwargs)) is None:
                raise Untraced(f"{READS_CACHE}, and its first argument is no batch of tokens")
            kind = id(block), index, (count := tokens.shape[1]) == 1
            if reason := sequence.refusals.get(kind):  # To open its slot again would copy the cache for nothing.
                raise Untraced(reason)
            if (slot := sequence.slot(kv_cache, index)) is None or (opened := slot.open(count)) is None:
                raise Untraced(f"{READS_CACHE} in a layer that is empty, or of an unusual kind")
            step = _Step(kv_cache, index, slot, tokens, opened, sequence.cross_states(kv_cache, index))
        call.keeps_every_row = call.may_be_repeated = True  # No padding is skipped, since the cache keeps every row.
        try:
            return self._run_traced(call, step, place, stand_in, is_asked)
        except Untraced as untraced:
            sequence.refusals[kind] = untraced.reason
            raise

    def _run_traced(self, call: BlockCall, step: _Step, place: Place, stand_in: type, is_asked: bool) -> Any:
        block, generator = call.block, torch.get_rng_state()
        if (compiler := self._compilers.get(type(block))) is None:
            compiler = self._compilers[type(block)] = BlockCompiler(type(block).__name__, self._model)
        given = block, *without_cache(call.args, call.kwargs, place), place, stand_in
        arguments = {"function": call_with_stand_in, "arguments": (*given, step.tokens, step.opened, step.cross)}
        result, uses = compiler.run_traced(call, arguments, partial(_changing_axes, call, step), is_asked)
        written = [index for action, *_, index in uses if action == UPDATE]
        if written and type(written[0]) is int and written[0] >= 0:
            self._indices[id(block)] = written[0]
        if any(
            index != step.layer or (action == LENGTH and not step.slot.has_whole_past) for action, *_, index in uses
        ):
            torch.set_rng_state(generator)  # The graph has written only to positions that nothing reads.
            raise Untraced(f"{READS_CACHE} in another layer than its own, or asks for a sliding one's length")
        if written:
            self._place, values = place, (call.args, call.kwargs, step.opened, step.cross, step.slot.has_whole_past)
            with compat.without_overrides():
                shortcuts_of(self._model).offer(call, values, step.kv_cache, (result, step.layer), self._follow)
                step.slot.commit(step.opened, step.tokens.shape[1])
        return result

    def _follow(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        place: Any = self._place
        kv_cache = kwargs.get(place) if type(place) is str else args[place] if place < len(args) else None
        sequence, index = self._sequences.get(id(kv_cache)), self._indices.get(id(block))
        if sequence is None or index is None or (tokens := _tokens_of(args, kwargs)) is None:
            return NotImplemented
        if (id(block), index, (count := tokens.shape[1]) == 1) in sequence.refusals:
            return NotImplemented
        if (slot := sequence.slot(kv_cache, index)) is None or (opened := slot.open(count)) is None:
            return NotImplemented
        cross = sequence.cross_states(kv_cache, index) if sequence.is_pair else None
        values = args, kwargs, opened, cross, slot.has_whole_past
        if (repeated := self._model.shortcuts.repeat(block, values, kv_cache)) is None or repeated[1] != index:
            return NotImplemented
        slot.commit(opened, count)
        return repeated[0]
