"""Runs a graph's plans under one autograd node."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from imbrex import _torch_compat as compat
from imbrex._dispatch.operator import ImbrexFunction
from imbrex._eager.replay import Ambient, call_unsaved
from imbrex._graph.failures import FAILURES
from imbrex._graph.plan.passes import Backward, Passes
from imbrex._graph.plan.steps import NoPlan
from imbrex._runtime import counters
from imbrex._runtime.native import native
from imbrex._runtime.precision import switch_of

recording_lock = threading.RLock()

_MOST_BACKWARD_PLANS = 8  # The results' gradients can be given, and can lie, in so many ways.


def why_no_plan(error: Exception) -> str:
    """Whatever stops a recording only costs speed. If the graph itself is at fault, running it raises the error."""
    return str(error) if isinstance(error, NoPlan) else f"{type(error).__name__}: {error}".splitlines()[0][:200]


class Plans:
    """Holds a graph's forward plan for some layout of its inputs, and the backward plans that go with it."""

    def __init__(self, name: str, passes: Passes, run_graph: Callable[..., Any]) -> None:
        self.passes, self._name, self._run_graph = passes, name, run_graph
        self.is_too_narrow = False  # A backward pass has met sizes that only the forward plan takes.
        self._backward: defaultdict[tuple[Any, ...], list[Backward]] = defaultdict(list)
        self._recordings, self._why_no_backward = 0, ""
        self._ambient = Ambient()
        self._autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def record_backward(self, douts: tuple[Tensor | None, ...]) -> Backward:
        backward = self.passes.backward(douts)
        self._backward[(switch_of("mkldnn"), *map(is_, douts, repeat(None)))].append(backward)
        return backward

    def find_backward(self, douts: tuple[Tensor | None, ...], arguments: tuple[Any, ...]) -> Any:
        """Returns a backward plan with its layout and its inputs, or a reason why there is none."""
        known = self._backward[(switch_of("mkldnn"), *map(is_, douts, repeat(None)))]
        for backward in known:
            if layout := backward.program.match(inputs := (*arguments, *backward.constants)):
                return backward, layout, inputs
        if not native.are_plain(arguments):
            return "it is given a tensor that no kernel can read"
        with recording_lock:
            if self._why_no_backward or self._recordings == _MOST_BACKWARD_PLANS:
                return self._why_no_backward or "its gradients lie in too many ways"
            self._recordings += 1
            try:
                backward = self.record_backward(douts)
            except Exception as error:
                self._why_no_backward = why_no_plan(error)
                return self._why_no_backward
        if layout := backward.program.match(inputs := (*arguments, *backward.constants)):
            return backward, layout, inputs
        self.is_too_narrow = True
        return "its sizes differ from those that were recorded"

    def differentiate_again(
        self, reason: str, inputs: Sequence[Any], generator: Tensor | None, douts: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """Runs the graph once more, operator by operator, so that autograd can do what no plan does."""
        counters.record_note(f"A backward pass of {self._name} had no plan: {reason}")
        is_differentiable = torch.is_grad_enabled()
        with (
            compat.outside_batching(),
            torch.enable_grad(),
            torch.random.fork_rng([]),
            torch.autocast("cpu", *self._autocast),
            sdpa_kernel(SDPBackend.MATH),  # Of stock's forms of attention, only this one has a second derivative.
        ):
            if generator is not None:
                torch.set_rng_state(generator)
            # The aliases end the pass here, even if one input was computed from another.
            wanted = {at: x.view_as(x) for at, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad}
            aliases = [wanted.get(at, value) for at, value in enumerate(inputs)]
            outputs = call_unsaved(lambda: self._ambient.call(self._run_graph, *aliases))
        given = [(output, dout) for output, dout in zip(outputs, douts, strict=True) if dout is not None]
        found = torch.autograd.grad(
            [output for output, _ in given],
            [*wanted.values()],
            [dout for _, dout in given],
            create_graph=is_differentiable,
            allow_unused=True,
        )
        return [*map(dict(zip(wanted, found, strict=True)).get, range(len(inputs)))]


def _check_unchanged(held: list[Any], versions: dict[int, int], places: Iterable[int]) -> None:
    for place in places:
        if (version := compat.version_of(held[place])) != versions[place]:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation:"
                f" a tensor of shape {list(held[place].shape)} is at version {version}; expected version"
                f" {versions[place]} instead"
            )


class PlanFunction(ImbrexFunction):
    """Its arguments are a tuple that `run_plans` makes, and the forward plan's inputs.

    What the backward plan reads goes through `save_for_backward`, so checkpoints and offloading see it. Parameters do
    not, since hooks would only slow them down. They are held, and their versions are checked here. The other inputs
    are held only for a second derivative, so an edit of one of them is an error only then.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, ...]:
        ctx.plans, layout, held, ctx.saved_places, ctx.generator = call
        passes = ctx.plans.passes
        outputs = passes.forward.run(layout, inputs)
        values = [*inputs, *outputs]
        ctx.save_for_backward(*map(values.__getitem__, ctx.saved_places))
        ctx.held, ctx.variables = held + [None] * passes.output_count, layout.variables
        versions = ctx.versions = {}
        for place in passes.tensor_inputs:
            if held[place] is not None:
                versions[place] = compat.version_of(held[place])
        ctx.set_materialize_grads(False)
        if passes.constant_results:
            ctx.mark_non_differentiable(*map(outputs.__getitem__, passes.constant_results))
        return tuple(outputs[: passes.result_count])

    @staticmethod
    def backward(ctx: Any, *douts: Tensor | None) -> tuple[Tensor | None, ...]:
        plans, saved = ctx.plans, ctx.saved_tensors
        passes, values = plans.passes, [*ctx.held]
        gradients: list[Tensor | None] = [None] * passes.argument_count
        if not compat.keeps_graph():
            ctx.held = []
        if all(map(is_, douts, repeat(None))):
            return None, *gradients
        _check_unchanged(values, ctx.versions, passes.needed_parameters)
        for place, tensor in zip(ctx.saved_places, saved, strict=True):
            values[place] = tensor
        found: Any = "a second derivative is wanted"
        if not torch.is_grad_enabled():
            found = plans.find_backward(douts, (*ctx.variables, *douts, *values))
        if type(found) is not str:
            backward, layout, inputs = found
            try:
                for place, gradient in zip(backward.places, backward.program.run(layout, inputs), strict=True):
                    gradients[place] = gradient
                return None, *gradients
            except FAILURES as error:  # One of stock's operators may differ from its fake form.
                found = why_no_plan(error)
        _check_unchanged(values, ctx.versions, ctx.versions)
        inputs = values[: passes.input_count]
        gradients[: len(inputs)] = plans.differentiate_again(found, inputs, ctx.generator, douts)
        return None, *gradients


_apply = compat.shortest_apply(PlanFunction)


def run_plans(plans: Plans, layout: Any, inputs: tuple[Any, ...], generator: Tensor | None) -> Any:
    """Runs the forward plan on its inputs. `generator` is the state from before their seeds were drawn."""
    passes = plans.passes
    if not passes.is_differentiable:
        return passes.forward.run(layout, inputs)
    if passes.unused_inputs:
        inputs = tuple(x.detach() if place in passes.unused_inputs else x for place, x in enumerate(inputs))
    held, saved_places = [*inputs], passes.saved_places
    if compat.top_saved_tensors_hooks(True) is not None:  # A checkpoint should be free to drop these too.
        saved_places = saved_places + passes.idle_inputs
    for place in passes.idle_inputs:
        held[place] = held[place][...]  # Padding's tracker would take a reference to the caller's object for a read.
    for place in saved_places:
        if place < passes.input_count:
            held[place] = None
    return _apply((plans, layout, held, saved_places, generator), *inputs)
