"""Chooses the plan for each call of a graph, and records a new one where none fits."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from imbrex._graph.failures import FAILURES, blame_graph, restoring_autocast
from imbrex._graph.plan.function import Plans, recording_lock, run_plans, why_no_plan
from imbrex._graph.plan.passes import Passes
from imbrex._graph.plan.recording import Recording
from imbrex._graph.plan.symbols import Labels
from imbrex._ops.dropout import SEED_LIMIT
from imbrex._runtime import counters
from imbrex._runtime.native import native
from imbrex._runtime.target import CPU

_MOST_RECORDINGS = 8  # Each other order of axes in memory needs one, and so does a size of 1.


class Planned:
    """Stands for `run_graph`, which takes tensors and sizes, and returns a tuple of tensors.

    A plan fixes all that the graph's Python has looked at: precision, autocast, and which inputs require a gradient.
    The caller has to keep those the same, as Dynamo's guards do. Sizes, strides and types are checked here.
    `side_results` has the places of the results that no user gets to hold.
    """

    def __init__(
        self,
        name: str,
        run_graph: Callable[..., Any],
        labels: Sequence[Labels],
        side_results: Collection[int],
        why_not: str,
    ) -> None:
        self._name, self._run_graph, self._labels, self._side_results = name, run_graph, labels, side_results
        self.why_not = why_not
        self.plans: list[Plans] = []
        self._recordings = 0

    def __call__(self, *inputs: Any) -> Any:
        for plans in self.plans:
            if not plans.is_too_narrow and (results := self._try(plans, inputs)) is not None:
                return results
        reason = self.why_not or self._record(inputs)
        if not reason and (results := self._try(self.plans[-1], inputs)) is not None:
            return results
        return self._run_one_by_one(inputs, reason or "its plan does not fit its inputs")

    def bound_to_sizes(self, inputs: tuple[Any, ...]) -> Callable[[tuple[Any, ...]], list[Tensor]] | None:
        """Returns a function that runs a plan on inputs of just these sizes, if one needs no autograd and no seeds."""
        for passes in (plans.passes for plans in self.plans):
            constants, program = tuple(passes.constants), passes.forward
            if not (passes.is_differentiable or passes.draws) and (layout := program.match(inputs + constants)):
                return lambda given: program.run(layout, given + constants)
        return None

    def _run_one_by_one(self, inputs: tuple[Any, ...], reason: str) -> Any:
        counters.record_note(f"{self._name} ran operator by operator: {reason}")
        with blame_graph():
            return self._run_graph(*inputs)

    def _try(self, plans: Plans, inputs: tuple[Any, ...]) -> Any:
        passes = plans.passes
        arguments = (*inputs, *passes.constants)
        if passes.seed_count:
            arguments = (*arguments, seeds := torch.empty(passes.seed_count, dtype=torch.int64, device=CPU))
        if (layout := passes.forward.match(arguments)) is None:
            return None
        generator = torch.get_rng_state() if passes.draws else None
        if passes.seed_count:
            seeds.random_(0, SEED_LIMIT)  # These are the numbers that one draw after another would give.
        try:
            return run_plans(plans, layout, arguments, generator)
        except FAILURES as error:
            reason = why_no_plan(error)
        # If the graph now runs, the fault was the plan's: one of stock's operators differs from its fake form.
        if generator is not None:
            torch.set_rng_state(generator)
        results = self._run_one_by_one(inputs, reason)
        self.plans, self.why_not = [each for each in self.plans if each is not plans], reason
        return results

    def _record(self, inputs: tuple[Any, ...]) -> str:
        """Adds a plan for these inputs, or returns the reason why it cannot."""
        if not native.are_plain(inputs):
            return "it is given a tensor that is not in the host's memory, or that no kernel can read"
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if any(tensor.numel() == 0 for tensor in tensors):
            return "it is given an empty tensor"
        if torch.is_grad_enabled() and any(tensor.is_inference() for tensor in tensors):
            return "it is given a tensor from inference mode"
        with recording_lock:
            if self._recordings == _MOST_RECORDINGS:
                return "its inputs lie in too many ways"
            self._recordings += 1
            try:
                with restoring_autocast():
                    recording = Recording(self._run_graph, inputs, self._labels, self._side_results)
                plans = Plans(self._name, Passes(self._name, recording), self._run_graph)
                # Stock's operators may have no backward plan. A forward plan would then only lose time.
                douts = plans.passes.usual_gradients(self._side_results) if plans.passes.has_cuts else ()
                if any(dout is not None for dout in douts):
                    plans.record_backward(douts)
            except Exception as error:
                self.why_not = why_no_plan(error)
                return self.why_not
            self.plans.append(plans)
        return ""
