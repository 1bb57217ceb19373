"""Decides, for each call of a block, which rows it can skip and which of its results they reach."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import map_arg

from imbrex import _torch_compat as compat
from imbrex._eager.replay import call_unsaved
from imbrex._graph.block_call import BlockGraph
from imbrex._graph.compile_graph import runner
from imbrex._padding.analysis import Analysis, Program
from imbrex._padding.candidates import Candidates
from imbrex._padding.flow import Flow
from imbrex._padding.marks import DIFFERS, Read, has
from imbrex._padding.packed_graph import Packer
from imbrex._padding.rows import Padding, guard_gradient


class _Prepared:
    def __init__(self, graph: BlockGraph) -> None:
        self.program, self._fused, self._lowered = Program(graph.fused), graph.fused, graph.lowered

    @cached_property
    def packer(self) -> Packer:
        return Packer(self._fused, self._lowered.module)


_prepared: WeakKeyDictionary[BlockGraph, _Prepared] = WeakKeyDictionary()


class Verdict(NamedTuple):
    marks: list[Tensor]  # There is one for each of the graph's outputs.
    padding: Padding | None = None
    run_packed: Callable[..., Any] | None = None


class _Remembered(NamedTuple):
    marks: dict[int, Tensor]
    consulted: dict[int, Tensor]
    outcome: Verdict | str  # A string names the reader.


class Verdicts:
    """Serves one call of a model. Its layers mostly share a graph and a mask, and so share one analysis."""

    def __init__(self) -> None:
        self.why_rejected = ""
        self.forget()

    def forget(self) -> None:
        """Has to be called when a tensor is written to, since that may be a mask."""
        self._candidates = Candidates()
        self._remembered: dict[tuple[Any, ...], list[_Remembered]] = {}

    def on(self, graph: BlockGraph, inputs: Sequence[Any], flow: Flow) -> Verdict | None:
        """Returns None if nothing is marked or can be skipped. Raises Read if the block reads a marked input."""
        marks = {at: flow.marks(x) for at, x in enumerate(inputs) if isinstance(x, Tensor) and flow.any_differs(x)}
        for place, padding in self._candidates.of(inputs):
            is_skipped = padding.is_skipped.unsqueeze(-1)
            outcome = self._outcome(graph, inputs, marks | {place: flow.marks(inputs[place]) | is_skipped}, padding)
            if isinstance(outcome, Verdict):
                return outcome
            self.why_rejected = self.why_rejected or outcome
        if not marks:
            return None
        if isinstance(outcome := self._outcome(graph, inputs, marks, None), str):
            raise Read(outcome)
        return outcome

    def _outcome(
        self, graph: BlockGraph, inputs: Sequence[Any], marks: dict[int, Tensor], padding: Padding | None
    ) -> Verdict | str:
        sizes = tuple(x.shape if isinstance(x, Tensor) else x for x in inputs)
        earlier = self._remembered.setdefault((graph, padding, sizes, *marks), [])
        for each in earlier:
            if all(inputs[at] is x for at, x in each.consulted.items()) and all(
                map(Tensor.equal, marks.values(), each.marks.values())
            ):
                return each.outcome
        if graph not in _prepared:
            _prepared[graph] = _Prepared(graph)
        if not _prepared[graph].program.is_repeatable:
            return "a block that changes its buffers"
        analysis = Analysis(_prepared[graph].program, inputs)
        try:
            analysis.follow(marks)
            outcome = _judge(graph, analysis, padding)
        except Read as read:
            outcome = str(read)
        analysis.close()
        earlier.append(
            _Remembered(
                {at: m.clone() for at, m in marks.items()}, {at: inputs[at] for at in analysis.consulted}, outcome
            )
        )
        return outcome


def _judge(graph: BlockGraph, analysis: Analysis, padding: Padding | None) -> Verdict | str:
    outputs = map_arg(_prepared[graph].program.outputs, analysis.stand_in)
    marks = [analysis.flow.marks(output) for output in outputs]
    if padding is None:
        return Verdict(marks)
    if not analysis.flow.has_hidden_keys:  # Without that, nothing shows that these rows are padding.
        return "no attention that hides them"
    is_real = ~padding.is_skipped.unsqueeze(-1)
    for output, of_output in zip(outputs, marks, strict=True):
        if (
            isinstance(output, Tensor)
            and output.shape[:-1] == is_real.shape[:-1]
            and (has(of_output, DIFFERS) & is_real).any()
        ):
            return "a block that mixes them into real positions"
    if (packed := _prepared[graph].packer.pack(analysis, padding)) is None:
        return "no row-wise operator to spare"
    run = runner(packed[0], graph.lowered.left)
    return Verdict(marks, padding, lambda *inputs: run(packed[1], *inputs))


class Skipped:
    """Says how a block's call skipped rows. A checkpoint keeps this for its recomputation."""

    def __init__(self, graph: BlockGraph, verdict: Verdict) -> None:
        self._graph, self._verdict = graph, verdict
        self.was_read = False

    def _verdict_for(self, graph: BlockGraph, inputs: Sequence[Any]) -> Verdict | None:
        """A reentrant checkpoint's recomputation has a graph of its own, with gradients. It may skip the same rows."""
        if graph is self._graph:
            return self._verdict
        with compat.without_overrides():
            verdict = None if self.was_read else Verdicts().on(graph, inputs, Flow(lambda tensor: tensor))
            ours, theirs = self._verdict.padding, verdict and verdict.padding
            return verdict if ours and theirs and ours.is_skipped.equal(theirs.is_skipped) else None

    def run(self, graph: BlockGraph, inputs: Sequence[Any]) -> Any:
        if (verdict := self._verdict_for(graph, inputs)) is None or verdict.run_packed is None:
            return graph.run(*inputs)
        generator = torch.get_rng_state() if self.was_read else None
        outputs = verdict.run_packed(*inputs)
        if generator is not None:  # The packed run has saved what the forward pass did, and what follows needs more.
            torch.set_rng_state(generator)
            return call_unsaved(partial(graph.run, *inputs))
        with compat.without_overrides():
            for output, marks in zip(outputs, verdict.marks, strict=True):
                if isinstance(output, Tensor) and output.dim() and (differs := has(marks, DIFFERS)).any():
                    guard_gradient(output, differs, self._is_diverted)
        return outputs

    def _is_diverted(self) -> bool:
        """Says whether a replay's graph will take the gradients that reach skipped rows."""
        return self.was_read and bool(compat.is_whole_backward_pass())
