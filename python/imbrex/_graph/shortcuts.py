"""Enters a layer's plan in a few microseconds, once an earlier layer has run the same graph in the same step.

In decoding or on a short text, Dynamo's guards and bytecode take longer than a block's kernels. The guards read three
things. Globals and classes have just been checked for the earlier layer, and so have the arguments, if they have the
same signature. The block's own modules were checked in an earlier step. Snapshots show that nothing has changed since.
The bytecode only picks the graph's inputs and arranges its results, so its choices are simply repeated.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._eager.mode import RoutingMode
from imbrex._eager.options import KEY, Changes, ModelState
from imbrex._graph.block_call import BlockCall, BlockGraph, GraphRun
from imbrex._graph.dynamo import Guarded
from imbrex._graph.failures import FAILURES
from imbrex._graph.snapshots import snapshot_of_block, snapshot_of_globals
from imbrex._runtime import precision
from imbrex._runtime.native import native
from imbrex._runtime.steps import popping

# It is given a block, its arguments and its keywords. It returns the block's result, or NotImplemented.
Follow = Callable[[nn.Module, Any, dict[str, Any]], Any]


class _NotRepeatable(Exception):
    """Says that the bytecode has done more than pick and arrange values."""


def _thread_state() -> tuple[Any, ...]:
    """Returns what a model's loop over its layers could change from one to the next."""
    of_thread = precision.of_thread
    modes = compat.dispatch_mode_count(), compat.dynamo_callback()
    autocast = compat.is_any_autocast_enabled() and (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"))
    precisions = of_thread.of_with, of_thread.of_module, compat.fp32_precision_of("mkldnn", "matmul")
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, precisions, modes


def _arranger(value: Any, places: dict[int, int], has_ints: bool = False) -> Callable[[Sequence[Any]], Any]:
    """Returns a function that builds a nested value like this one, out of the tensors at the same places.

    An int may be a size, which would change. It is taken as it is only where the caller says that it `has_ints`.
    """
    if id(value) in places:
        return itemgetter(places[id(value)])
    if type(value) in (tuple, list):
        kind, parts = type(value), [_arranger(part, places, has_ints) for part in value]
        return lambda tensors: kind([part(tensors) for part in parts])
    if value is None or type(value) is str or (has_ints and type(value) in (bool, int)):
        return lambda tensors: value
    raise _NotRepeatable


def _guarded_values(call: BlockCall) -> Guarded:
    if (guarded := call.notes["trace"].guarded(call.traced_arguments)) is None:
        raise _NotRepeatable
    return guarded  # type: ignore[no-any-return]


class _Approval(NamedTuple):
    """Says that a graph suits all calls with some signature, in this step."""

    graph: BlockGraph
    sizes: tuple[int, ...]  # These are the graph's inputs that are no tensors.
    run: Callable[[tuple[Any, ...]], list[Tensor]]
    globals_if_unchanged: Callable[[], object]


class _Shortcut:
    """Repeats one block's run of one graph. It serves the calls with the same structure, and keeps no tensor alive."""

    def __init__(self, call: BlockCall, run: GraphRun, signature: tuple[Any, ...], result: Any, uses: Any) -> None:
        (self._structure, _, given), self._changes = signature, Changes.count
        given_ids = set(map(id, given))
        weights = tuple(each for each in run.inputs if type(each) is not int and id(each) not in given_ids)
        self._weights_of = snapshot_of_block(call.block, _guarded_values(call), weights)
        if self._weights_of(call.block) is None or len(run.inputs) < 2:
            raise _NotRepeatable
        # Equal ints may be one object, so each size gets a stand-in of its own.
        inputs = [object() if type(each) is int else each for each in run.inputs]
        sizes = [each for each in inputs if type(each) is object]
        places = {id(each): place for place, each in enumerate((*given, *weights, *sizes))}
        self.pick_inputs = itemgetter(*(places[id(each)] for each in inputs))
        places = {id(each): place for place, each in enumerate((*run.outputs, *given))}
        self.result_from, self.uses_from = _arranger(result, places), _arranger(uses, places, has_ints=True)

    def weights_if_it_serves(self, block: nn.Module, structure: bytes | None) -> tuple[Tensor, ...] | None:
        return self._weights_of(block) if structure == self._structure and Changes.count == self._changes else None


class _Step(threading.local):
    """Says how far this thread has come through the layers."""

    def __init__(self) -> None:
        self.next_place = -1  # The step goes on if the block at this place of its list comes next.
        self.approvals: dict[object, list[_Approval]] = {}  # They go by signature and thread state.
        self.follow: Follow | None = None


class Shortcuts:
    """Serves one model."""

    def __init__(self) -> None:
        self._step = _Step()
        self._known: dict[tuple[int, BlockGraph], _Shortcut | None] = {}
        self._globals: dict[BlockGraph, Callable[[], object]] = {}

    def offer(self, call: BlockCall, values: Any, kv_cache: Any, results: tuple[Any, Any], follow: Follow) -> None:
        """Lets later layers of this step, and this block in later steps, repeat the run that `call` has just made.

        values: all that the traced function was given but the block, in the form that `follow` will give `repeat`.
        results: the block's result, and its uses of `kv_cache`.
        """
        step, block, run = self._step, call.block, call.graph_run
        if (place := block.__dict__[KEY].place) != step.next_place:
            step.approvals.clear()
        step.next_place = -1
        if run is None or run.graph.has_variable_numbers or compat.has_hooks(block):  # A hook may change anything.
            return
        bind = getattr(run.graph.run, "bound_to_sizes", None)  # A graph in segments has none.
        if not (bind and (signature := native.signature_of(values, kv_cache)) and (plan := bind(run.inputs))):
            return
        key, sizes = (id(block), run.graph), tuple(each for each in run.inputs if type(each) is int)
        with suppress(_NotRepeatable):
            if (shared := self._globals.get(run.graph)) is None or shared() is None:
                shared = self._globals[run.graph] = snapshot_of_globals(_guarded_values(call))
            approval = _Approval(run.graph, sizes, plan, shared)
            step.approvals.setdefault((*signature[:2], _thread_state()), []).append(approval)
            step.next_place, step.follow = place + 1, follow
            known = self._known.get(key)
            if key not in self._known or (known and known.weights_if_it_serves(block, signature[0]) is None):
                self._known[key] = None
                self._known[key] = _Shortcut(call, run, signature, *results)

    def take(self, block: nn.Module, place: int, args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns what a call of the block does, or NotImplemented if that has to go the long way."""
        step = self._step
        if place != step.next_place or (follow := step.follow) is None:
            step.next_place = -1
            return NotImplemented
        if not (modes := compat.mode_count()):
            result = follow(block, args, kwargs)
        elif modes == 1 and isinstance(mode := compat.mode_at(0), RoutingMode):
            result = native.call_between([popping(mode)], follow, (block, args, kwargs), {})
        else:
            return NotImplemented
        if result is not NotImplemented:
            step.next_place = place + 1
        return result

    def repeat(self, block: nn.Module, values: Any, kv_cache: Any) -> tuple[Any, Any] | None:
        """Runs the block's plan, and returns its result and its uses of the cache. None means that it may not."""
        structure, layouts, given = native.signature_of(values, kv_cache) or (None, None, ())
        for approval in self._step.approvals.get((structure, layouts, _thread_state()), ()):
            shortcut = self._known.get((id(block), approval.graph))
            if shortcut is not None and (weights := shortcut.weights_if_it_serves(block, structure)) is not None:
                break
        else:
            return None
        if approval.globals_if_unchanged() is None:
            return None
        try:
            tensors = *approval.run(shortcut.pick_inputs(given + weights + approval.sizes)), *given
        except FAILURES:  # A weight's `.data` has been replaced by one of another kind, or the call is wrong.
            return None
        return shortcut.result_from(tensors), shortcut.uses_from(tensors)


def shortcuts_of(model: ModelState) -> Shortcuts:
    if model.shortcuts is None:
        model.shortcuts = Shortcuts()
    return model.shortcuts  # type: ignore[no-any-return]
