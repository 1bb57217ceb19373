"""Runs one model's blocks that read a KV cache through their graphs, and enters those in few microseconds.

A block of a small model takes about as long to compute as Dynamo's guards take to check. So in each step only the first
layer has them checked. A later layer runs the same graph unchecked if its arguments have the same signature, and if its
own modules have not changed since those guards last held for it.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._eager.mode import RoutingMode
from imbrex._eager.options import KEY, ModelState, Options
from imbrex._graph.block_call import BlockCall, BlockGraph
from imbrex._graph.compiler import BlockCompiler, Untraced, precisions_now
from imbrex._graph.decoding.sequence import ByCache, Sequence, stand_in_of
from imbrex._graph.decoding.slots import Opened, Slot
from imbrex._graph.decoding.stand_ins import LENGTH, UPDATE
from imbrex._graph.dynamo import Trace
from imbrex._graph.failures import FAILURES
from imbrex._graph.kv_cache import READS_CACHE, Place, Use, call_with_stand_in, find_cache, without_cache
from imbrex._runtime import precision
from imbrex._runtime.calls import tensors_in
from imbrex._runtime.modes import announce_read
from imbrex._runtime.native import native
from imbrex._runtime.steps import popping

_MISSED = object()
_OPAQUE = ModuleType, Options  # A snapshot does not look into these.


class _Known(NamedTuple):
    """Says how a block was last run."""

    place: Place  # Its cache came there among the arguments.
    index: int  # It wrote this layer.
    stand_in: type
    trace: Trace
    precisions: object
    function: Callable[..., Any]  # It is the trace, bound to its plans.
    uses: list[Use]


class _Step(NamedTuple):
    """Describes a block's call once its slot is open."""

    slot: Slot
    opened: Opened
    count: int
    arguments: tuple[Any, ...]  # These are for `call_with_stand_in`.


class _DecodingCall(BlockCall):
    def run_graph(self, graph: BlockGraph, *inputs: Any) -> Any:
        """Skips no padding, since the cache keeps every row."""
        return graph.run(*inputs)


def _tokens_of(args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    first = args[0] if args else next(iter(kwargs.values()))
    return first if type(first) is Tensor and first.dim() == 3 and first.numel() > 0 else None


def _changing_axes(step: _Step) -> list[tuple[Tensor, int]]:
    """Guesses the axes of the batch and of the lengths: of the new tokens, of the cache, and of an encoder's output."""
    _, args, kwargs, _, _, tokens, opened, cross = step.arguments
    cached = tensors_in((opened, cross))
    sizes = {*tokens.shape[:2], *(tensor.shape[2] for tensor in cached)}
    axes = [(tensor, axis) for tensor in cached for axis in (0, 2)]
    for tensor in tensors_in((args, kwargs)):
        axes += [(tensor, axis) for axis in range(2 if tensor.dim() == 3 else tensor.dim()) if type(tensor) is Tensor]
    return [(tensor, axis) for tensor, axis in axes if tensor.shape[axis] in sizes and tensor.shape[axis] > 1]


class Decoder:
    """`run_block` is the long way into a block. `why_not_now` says what keeps a block from running any graph."""

    def __init__(
        self, model: ModelState, run_block: Callable[..., Any], why_not_now: Callable[[nn.Module], str]
    ) -> None:
        self._model, self._run_block, self._why_not_now = model, run_block, why_not_now
        self._compilers: dict[type, BlockCompiler] = {}
        self._known: dict[int, _Known] = {}
        self._indices: dict[int, int] = {}  # These blocks write another layer than their place in their list says.
        self._sequences: ByCache[Sequence] = ByCache()

    def _open(self, sequence: Sequence, kv_cache: Any, index: int, call: tuple[Any, ...]) -> _Step | None:
        """`call` has the block, its arguments and keywords, the cache's place among them, and the stand-in's class."""
        block, args, kwargs, place, stand_in = call
        tokens, slot = _tokens_of(args, kwargs), sequence.slot(kv_cache, index)
        if tokens is None or slot is None or (opened := slot.open(count := tokens.shape[1])) is None:
            return None
        held = tokens, (*opened,), sequence.cross_states(kv_cache, index)
        return _Step(slot, opened, count, (block, *without_cache(args, kwargs, place), place, stand_in, *held))

    def run(self, call: BlockCall, is_asked: bool) -> Any:
        """Returns the block's result, or raises Untraced. It traces the call if no graph fits."""
        place, kv_cache = find_cache(call.args, call.kwargs)[0]
        if not compat.CAN_EXTEND_CACHES or call.is_in_function or (stand_in := stand_in_of(kv_cache)) is None:
            raise Untraced(f"it reads a {type(kv_cache).__name__} that is of an unusual kind, or in a checkpoint")
        announce_read("decoding", (call.args, call.kwargs))
        sequence = self._sequences.get(id(kv_cache)) or self._sequences.add(kv_cache, Sequence(kv_cache))
        with compat.without_overrides():
            tokens = _tokens_of(call.args, call.kwargs)
            kind = id(call.block), tokens is not None and tokens.shape[1] == 1
        if reason := sequence.refusals.get(kind):  # To open its slot again would copy the cache for nothing.
            raise Untraced(reason)
        index = self._indices.get(id(call.block), call.block.__dict__[KEY].place)
        with compat.without_overrides():
            step = self._open(sequence, kv_cache, index, (call.block, call.args, call.kwargs, place, stand_in))
        if step is None:
            raise Untraced(f"{READS_CACHE} in a layer that is empty, or of an unusual kind")
        try:
            return self._run_traced(call, step, index, is_asked)
        except Untraced as untraced:
            if index == self._indices.get(id(call.block), index):
                sequence.refusals[kind] = untraced.reason
            raise

    def _run_traced(self, call: BlockCall, step: _Step, index: int, is_asked: bool) -> Any:
        block, generator = call.block, torch.get_rng_state()
        if (compiler := self._compilers.get(type(block))) is None:
            compiler = self._compilers[type(block)] = BlockCompiler(type(block).__name__, self._model, decodes=True)
        decoding = _DecodingCall(block, call.args, call.kwargs, notes={})
        arguments = {"function": call_with_stand_in, "arguments": step.arguments}
        result, uses = compiler.run_traced(decoding, arguments, partial(_changing_axes, step), is_asked)
        written = [used for action, used in uses if action == UPDATE]
        if written and type(written[0]) is int and written[0] >= 0:
            self._indices[id(block)] = written[0]
        is_right = all(used == index and (action != LENGTH or step.slot.has_whole_past) for action, used in uses)
        if not is_right:  # The graph has written only to positions that nothing reads.
            torch.set_rng_state(generator)
            raise Untraced(f"{READS_CACHE} in another layer than its own, or asks for a sliding one's length")
        if written:
            with compat.without_overrides():
                step.slot.commit(step.opened, step.count)
            trace, (place, stand_in) = decoding.notes["trace"], step.arguments[3:5]
            function = trace.bound_to(trace.graph.run)
            self._known[id(block)] = _Known(place, index, stand_in, trace, precisions_now(), function, uses)
        return result

    def run_bare(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Does what `run_block` does, for a block that has no hooks and is called without gradients."""
        if (known := self._known.get(id(block))) is not None:
            if not (modes := compat.mode_count()):
                result = self._run_known(known, block, args, kwargs)
            elif modes == 1 and isinstance(mode := compat.mode_at(0), RoutingMode):
                result = native.call_between([popping(mode)], self._run_known, (known, block, args, kwargs), {})
            else:
                result = _MISSED
            if result is not _MISSED:
                return result
        return self._run_block(block, *args, **kwargs)

    def _run_known(self, known: _Known, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        place, index, stand_in, trace, _, function, expected_uses = known
        kv_cache = kwargs.get(place) if type(place) is str else args[place] if place < len(args) else None
        if (sequence := self._sequences.get(id(kv_cache))) is None:
            return _MISSED
        if index != sequence.next_index:
            sequence.approved.clear()
        if (step := self._open(sequence, kv_cache, index, (block, args, kwargs, place, stand_in))) is None:
            return _MISSED
        state = compat.is_any_autocast_enabled(), precision.of_thread.of_with, compat.dispatch_mode_count()
        signature = native.signature_of((step.arguments[1:3], step.arguments[5:], state))
        checked, snapshot = sequence.snapshots.get(id(block), (None, None))
        is_unchanged = checked is trace and snapshot.holds()
        if not (is_unchanged and (trace, signature) in sequence.approved):
            if not self._guards_hold(known, kv_cache, step):
                return _MISSED
            if not is_unchanged and (snapshot is None or snapshot.is_complete()):
                sequence.snapshots[id(block)] = trace, native.Snapshot(block, _OPAQUE)
            if signature is not None:
                sequence.approved.add((trace, signature))
        try:
            result, uses = function(call_with_stand_in, step.arguments)
        except FAILURES:
            return _MISSED
        if uses != expected_uses:
            return _MISSED
        step.slot.commit(step.opened, step.count)
        sequence.next_index = index + 1
        return result

    def _guards_hold(self, known: _Known, kv_cache: Any, step: _Step) -> bool:
        block = step.arguments[0]
        if known.precisions != precisions_now() or stand_in_of(kv_cache) is not known.stand_in:
            return False
        if not step.slot.has_whole_past and (LENGTH, known.index) in known.uses:
            return False
        arguments = {"function": call_with_stand_in, "arguments": step.arguments}
        return not self._why_not_now(block) and self._compilers[type(block)].fits(known.trace, arguments)
