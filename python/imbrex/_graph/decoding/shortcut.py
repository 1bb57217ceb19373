"""Enters a layer's plan in a few microseconds, once an earlier layer has run the same graph in the same step.

Dynamo's guards and bytecode take as long as a small block's kernels. The guards look at three things. What all layers
share, such as classes and globals, has just been checked for the earlier layer. So have the arguments, if they have the
same signature. The block's own modules were checked in an earlier step, and a snapshot shows that they are unchanged.
The bytecode only picks the graph's inputs from the arguments and the modules, so its choices are simply repeated.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._eager.options import Options
from imbrex._graph.block_call import BlockGraph
from imbrex._graph.decoding.slots import Slot
from imbrex._runtime import precision
from imbrex._runtime.native import native

_OPAQUE = ModuleType, Options  # A snapshot does not look into these.


def thread_state() -> tuple[Any, ...]:
    """Returns what a model's loop over its layers could change from one to the next."""
    of_thread = precision.of_thread
    modes = compat.dispatch_mode_count(), compat.dynamo_callback()
    return torch.is_grad_enabled(), compat.is_any_autocast_enabled(), of_thread.of_with, of_thread.of_module, modes


class GraphRun(NamedTuple):
    """Describes a call of a block that Dynamo's guards have let through."""

    graph: BlockGraph
    tensors: tuple[Tensor, ...]  # These were among its arguments and in its slot, in the order of its signature.
    inputs: tuple[Any, ...]
    outputs: Sequence[Tensor]
    result: Any


class Approval(NamedTuple):
    """Says that a graph suits all calls with some signature, in this step."""

    graph: BlockGraph
    sizes: tuple[int, ...]  # These are the graph's inputs that are no tensors.
    run: Callable[[tuple[Any, ...]], list[Tensor]]


def approval_of(run: GraphRun) -> Approval | None:
    bind = getattr(run.graph.run, "bound_to_sizes", None)  # A graph in segments has none.
    plan = bind and bind(run.inputs)
    return plan and Approval(run.graph, tuple(each for each in run.inputs if type(each) is int), plan)  # type: ignore[no-any-return]


def _places(wanted: Sequence[Any], among: Sequence[Any]) -> list[int]:
    """Raises KeyError if a value is not there."""
    places = {id(value): place for place, value in enumerate(among)}
    return [places[id(value)] for value in wanted]


class Shortcut:
    """Repeats a run for one block and one KV cache. It raises KeyError if the bytecode did more than pick values."""

    def __init__(self, block: nn.Module, index: int, slot: Slot, run: GraphRun) -> None:
        self.graph, self.index, self.slot = run.graph, index, slot
        snapshot = native.Snapshot(block, _OPAQUE, compat.UNREAD_IN_INFERENCE)
        self.is_block_unchanged = snapshot.holds
        given = set(map(id, run.tensors))
        self._weights = tuple(each for each in run.inputs if type(each) is not int and id(each) not in given)
        if not snapshot.has_all(self._weights):
            raise KeyError("an input comes from neither the arguments nor the block")
        # Equal ints may be one object, so each size gets a stand-in of its own.
        inputs = [object() if type(each) is int else each for each in run.inputs]
        sizes = [each for each in inputs if type(each) is object]
        self._pick_inputs = itemgetter(*_places(inputs, (*run.tensors, *self._weights, *sizes)))
        self._is_tuple = type(run.result) is tuple
        self._results = _places(run.result if self._is_tuple else [run.result], (*run.outputs, *run.tensors, None))

    def run(self, approval: Approval, tensors: tuple[Tensor, ...]) -> Any:
        values = *approval.run(self._pick_inputs(tensors + self._weights + approval.sizes)), *tensors, None
        return (*map(values.__getitem__, self._results),) if self._is_tuple else values[self._results[0]]
