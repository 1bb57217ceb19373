"""Runs a graph, and later its backward passes, on fake tensors under the recorder."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imbrex import _dynamo_compat as dynamo_compat
from imbrex import _torch_compat as compat
from imbrex._graph.plan.recorder import Recorder
from imbrex._graph.plan.steps import Buffer, NoPlan, Step, View
from imbrex._graph.plan.symbols import Labels, Symbols, expression_of
from imbrex._runtime import counters


class Pass(NamedTuple):
    """One pass over a graph. An input is a buffer, a size, or None for a gradient that is not given."""

    inputs: list[Any]
    steps: list[Step]
    outputs: list[View | None]
    record: counters.Counters  # It holds the calls that were left to stock, which a profile has to count each time.


def _nodes_behind(output: Tensor) -> set[Any]:
    found, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return found


def _leaves_among(nodes: set[Any]) -> set[int]:
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def _can_share_a_node(first: Tensor, second: Tensor) -> bool:
    """Says whether autograd would treat two results alike if one node made both.

    That node frees all that it saved at once, sends a gradient or None to every input, and hides what flows from one
    result to the other.
    """
    behind_first, behind_second = _nodes_behind(first), _nodes_behind(second)
    edges = {edge for node in behind_second for edge in node.next_functions}
    return (
        (first.grad_fn, first.output_nr) not in edges
        and _leaves_among(behind_first) == _leaves_among(behind_second)
        and any(map(compat.saves_tensors, behind_first & behind_second))
    )


class Recording:
    """Holds the forward pass. It keeps autograd's graph of the fake tensors, to record a backward pass on demand."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        labels: Sequence[Labels],
        side_results: Collection[int],
    ) -> None:
        self.symbols, self.recorder = Symbols(), Recorder()
        self.is_parameter = [isinstance(value, nn.Parameter) for value in inputs]
        has_gradients = torch.is_grad_enabled()
        with self._outside_callers_modes(torch.is_autocast_enabled("cpu")), torch.set_grad_enabled(has_gradients):
            self._inputs = [self.symbols.fake_input(*pair) for pair in zip(inputs, labels, strict=True)]
            declared = list(map(self._declare, self._inputs))
            with self._recording() as record, torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                self._outputs = list(function(*self._inputs))
            if torch.is_grad_enabled() != has_gradients:
                raise NoPlan("it leaves gradients switched on or off")
        self.forward = Pass(declared, self.recorder.steps, self._views_of_results(), record)
        self.is_differentiable = [output.requires_grad for output in self._outputs]
        if any(self.is_differentiable) and not has_gradients:
            raise NoPlan("it switches gradients on")
        self.unused_places = self._check_autograd_graph(side_results)

    @contextmanager
    def _outside_callers_modes(self, has_autocast: bool) -> Iterator[None]:
        with (
            compat.without_dispatch_modes(),
            compat.python_dispatcher(),  # It has the forms of operators that take symbolic sizes.
            dynamo_compat.unreported(),
            torch.inference_mode(False),
            torch.autograd.set_detect_anomaly(False),
            torch.autocast("cpu", torch.get_autocast_dtype("cpu"), enabled=has_autocast, cache_enabled=False),
        ):
            yield

    @contextmanager
    def _recording(self) -> Iterator[counters.Counters]:
        self.recorder.steps = []
        with counters.diverted() as record, self.symbols.fake_mode, self.recorder:
            yield record

    def _declare(self, value: Any) -> Any:
        """Notes an input's sizes now, since PyTorch later replaces a variable that it finds equal to another."""
        if not isinstance(value, Tensor):
            return expression_of(value)
        buffer = self.recorder.new_buffer(value, is_input=True)
        buffer.sizes, buffer.strides = (tuple(map(expression_of, each)) for each in (buffer.sizes, buffer.strides))
        return buffer

    def _pack(self, tensor: Tensor) -> tuple[Tensor, int]:
        self.recorder.keep(tensor)
        return tensor if tensor.is_leaf else tensor.detach(), compat.version_of(tensor)

    @staticmethod
    def _unpack(packed: tuple[Tensor, int]) -> Tensor:
        if compat.version_of(packed[0]) != packed[1]:  # Autograd checks this only when there are no hooks.
            raise NoPlan("it changes a tensor that its backward pass needs")
        return packed[0]

    def _is_whole_buffer(self, view: View) -> bool:
        """Says whether a view is all of a buffer that the plan makes, so that it can be a tensor of its own."""
        buffer, example_of = view.buffer, self.symbols.example_of
        if buffer.is_input or view.dtype != buffer.dtype or expression_of(view.offset) != 0:
            return False
        elements = 1
        for stride, size in sorted(zip(view.strides, view.sizes, strict=True), key=lambda pair: example_of(pair[0])):
            if example_of(size) != 1 and stride != elements:
                return False
            elements = elements * size
        return bool(elements == math.prod(buffer.sizes))

    def _views_of_results(self) -> list[View | None]:
        if not all(isinstance(output, Tensor) for output in self._outputs):
            raise NoPlan("it returns a number")
        views = [self.recorder.view_of(output) for output in self._outputs]
        if len({view.buffer for view in views}) < len(views) or not all(map(self._is_whole_buffer, views)):
            raise NoPlan("it returns a view of another tensor")
        return [*views]

    def _check_autograd_graph(self, side_results: Collection[int]) -> list[int]:
        """Returns the places of the inputs that require a gradient, but to which none can flow."""
        results = {place: output for place, output in enumerate(self._outputs) if output.requires_grad}
        main = [output for place, output in results.items() if place not in side_results]
        if any(output.is_leaf for output in results.values()):
            raise NoPlan("it returns a new leaf of autograd's graph")
        if not all(_can_share_a_node(*pair) for pair in permutations(main, 2)):
            raise NoPlan("its results need autograd nodes of their own")
        reached = _leaves_among(set().union(*map(_nodes_behind, results.values())))
        return [
            place
            for place, value in enumerate(self._inputs)
            if isinstance(value, Tensor) and value.requires_grad and id(value) not in reached
        ]

    def backward(self, douts: Sequence[Tensor | None]) -> Pass:
        """Records the pass for gradients that lie as these do. It has an output for each input of the graph."""
        wanted = [value for value in self._inputs if isinstance(value, Tensor) and value.requires_grad]
        with self._outside_callers_modes(has_autocast=False), torch.no_grad():
            given = {
                place: self.symbols.fake_like(dout, self._outputs[place].shape)
                for place, dout in enumerate(douts)
                if dout is not None
            }
            declared = [self._declare(given[place]) if place in given else None for place in range(len(douts))]
            with self._recording() as record:
                outputs = [self._outputs[place] for place in given]
                found = torch.autograd.grad(outputs, wanted, [*given.values()], retain_graph=True, allow_unused=True)
                gradients = dict(zip(map(id, wanted), found, strict=True))
                taken = set(self.recorder.kept_for_backward)
                views = [
                    self._own_gradient(gradients.get(id(value)), value, is_parameter, taken)
                    for value, is_parameter in zip(self._inputs, self.is_parameter, strict=True)
                ]
        return Pass(declared, self.recorder.steps, views, record)

    def _own_gradient(self, gradient: Tensor | None, input: Any, is_parameter: bool, taken: set[Buffer]) -> View | None:
        """Copies a gradient that is not a tensor of its own, or that autograd would copy to lie as its parameter."""
        if gradient is None:
            return None
        view, example_of = self.recorder.view_of(gradient), self.symbols.example_of
        lies_well = not is_parameter or all(
            example_of(size) == 1 or example_of(ours) == example_of(theirs)
            for size, ours, theirs in zip(input.shape, view.strides, input.stride(), strict=True)
        )
        if view.buffer in taken or not lies_well or not self._is_whole_buffer(view):
            view = self.recorder.view_of(torch.empty_like(input).copy_(gradient))
        taken.add(view.buffer)
        return view
