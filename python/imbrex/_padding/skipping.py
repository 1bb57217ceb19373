"""Decides, for each call of a block, which rows it can skip and which of its results they reach."""

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.fx import map_arg

from imbrex import _torch_compat as compat
from imbrex._eager.replay import call_unsaved
from imbrex._graph.block_call import BlockGraph
from imbrex._padding.analysis import Analysis, Program
from imbrex._padding.candidates import Candidates, possible_masks
from imbrex._padding.guard import guard_gradient
from imbrex._padding.marks import DIFFERS, Read, Shadow, Shadows, has, highest, only_differing, storage_of
from imbrex._padding.packed_graph import Packer
from imbrex._padding.proof import Proof
from imbrex._padding.rows import Padding

_shape_of = operator.attrgetter("shape")


class _Prepared:
    """Holds what depends on a graph alone. Each part is made when it is first needed."""

    def __init__(self, graph: BlockGraph, inputs: Sequence[Any]) -> None:
        self._fused, self._graph = graph.fused, weakref.proxy(graph)  # The graph is this object's key in `_prepared`.
        self.has_storage = [isinstance(x, Tensor) and storage_of(x) is not None for x in inputs]
        self.is_data = [isinstance(x, Tensor) and not isinstance(x, nn.Parameter) for x in inputs]
        self.is_number = [not isinstance(x, Tensor) for x in inputs]
        self.places = [*compress(range(len(inputs)), self.has_storage)]
        self._proofs: dict[tuple[int, ...], Proof] = {}

    @cached_property
    def program(self) -> Program:
        return Program(self._fused)

    def proof(self, inputs: Sequence[Any], marks: dict[int, Tensor]) -> Proof | None:
        """Returns the proof that serves these marks, if they are those of whole rows and it holds."""
        if any(each.dim() != 3 or each.shape != (*inputs[at].shape[:2], 1) for at, each in marks.items()):
            return None
        if (places := tuple(marks)) not in self._proofs:
            self._proofs[places] = Proof(self.program, places)
        return self._proofs[places] if self._proofs[places].holds else None

    @cached_property
    def packer(self) -> Packer:
        return Packer(self._graph)


_prepared: weakref.WeakKeyDictionary[BlockGraph, _Prepared] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Verdict:
    marks: list[Tensor | None]  # Each of the graph's outputs has its marks here, or None if it is exact.
    padding: Padding | None = None
    run_packed: Callable[..., Any] | None = None


class _Remembered(NamedTuple):
    places: list[int]
    masks: list[Any]  # The outcome holds as long as the inputs at `places` are these very objects.
    outcome: Verdict | str | None  # A string names the reader.


class Verdicts:
    """Serves one call of a model. Its layers mostly share a graph and a mask, and so share one analysis.

    Equal marks are made the same object, so that a later layer is recognised by identities and sizes alone.
    """

    def __init__(self, hiding: float) -> None:
        self.why_rejected, self._hiding = "", hiding
        self._distinct_marks: list[Tensor] = []
        self._prepared: dict[BlockGraph, _Prepared] = {}
        self.forget()

    def forget(self) -> None:
        """Has to be called when a tensor is written to, since that may be a mask."""
        self._candidates = Candidates(self._hiding)
        self._remembered: dict[tuple[Any, ...], list[_Remembered]] = {}

    def on(
        self, graph: BlockGraph, inputs: Sequence[Any], shadows: Shadows
    ) -> tuple[Verdict | None, dict[int, Shadow], list[UntypedStorage]]:
        """Returns the verdict, the shadows of the marked inputs by their places, and the storages of all inputs.

        The verdict is None if nothing is marked or can be skipped. Raises Read if the block reads a marked input.
        """
        if graph not in self._prepared:
            self._prepared[graph] = _prepared.get(graph) or _prepared.setdefault(graph, _Prepared(graph, inputs))
        prepared, marked, marks = self._prepared[graph], {}, {}
        storages = [*map(Tensor.untyped_storage, compress(inputs, prepared.has_storage))]
        for at, storage in zip(prepared.places, storages, strict=True):
            if storage in shadows.of_storage and 0 not in inputs[at].shape:
                marked[at] = shadows.of_storage[storage]
                marks[at] = marked[at].read(inputs[at])
        sizes = graph, *map(_shape_of, compress(inputs, prepared.is_data)), *compress(inputs, prepared.is_number)
        if (known := self._recall(sizes, inputs, marks)) is None:
            differing = {at: self._shared(x) for at, x in marks.items() if shadows.differs_anywhere(inputs[at])}
            known = self._recall(sizes, inputs, differing) or self._decide(graph, sizes, inputs, differing)
            marked = {at: marked[at] for at in differing} or marked
        if type(known.outcome) is str:
            raise Read(known.outcome)
        return known.outcome, marked, storages  # type: ignore[return-value]

    def _shared(self, marks: Tensor) -> Tensor:
        for each in self._distinct_marks:
            if each is marks or each.equal(marks):
                return each
        self._distinct_marks.append(marks)
        return marks

    def _recall(self, sizes: Any, inputs: Sequence[Any], marks: dict[int, Tensor]) -> _Remembered | None:
        key = sizes, *marks, *map(id, map(marks.__getitem__, marks))
        for each in self._remembered[key] if key in self._remembered else ():  # noqa: SIM401
            if False not in map(operator.is_, map(inputs.__getitem__, each.places), each.masks):
                return each
        return None

    def _remember(self, sizes: Any, marks: dict[int, Tensor], remembered: _Remembered) -> _Remembered:
        self._remembered.setdefault((sizes, *marks, *map(id, marks.values())), []).append(remembered)
        return remembered

    def _decide(self, graph: BlockGraph, sizes: Any, inputs: Sequence[Any], marks: dict[int, Tensor]) -> _Remembered:
        consulted: set[int] = set()
        for place, mask_place, length_axis in possible_masks(inputs):
            consulted |= {mask_place} - marks.keys()
            for padding in self._candidates.in_mask(inputs[mask_place], length_axis):
                rows = padding.is_skipped.unsqueeze(-1).to(torch.uint8)
                rows = self._shared(rows | marks[place] if place in marks else rows)
                joined = dict(sorted({**marks, place: rows}.items()))
                outcome, places = self._analyse(graph, inputs, joined, padding, tokens=place)
                if isinstance(outcome, Verdict):
                    found = _Remembered([*places], [inputs[at] for at in places], outcome)
                    self._remember(sizes, joined, found)  # The next layer's tokens come with these marks.
                    return self._remember(sizes, marks, found)
                self.why_rejected = self.why_rejected or outcome
        whole, places = self._analyse(graph, inputs, marks, None, tokens=None) if marks else (None, set())
        consulted |= places
        return self._remember(sizes, marks, _Remembered([*consulted], [inputs[at] for at in consulted], whole))

    def _analyse(
        self,
        graph: BlockGraph,
        inputs: Sequence[Any],
        marks: dict[int, Tensor],
        padding: Padding | None,
        tokens: int | None,
    ) -> tuple[Verdict | str, set[int]]:
        """Returns a verdict or a reader, and the places of the inputs whose values that depends on."""
        prepared = self._prepared[graph]
        if not prepared.program.is_repeatable:
            return "a block that changes its buffers", set()
        analysis, proof = Analysis(prepared.program, inputs, self._hiding), prepared.proof(inputs, marks)
        try:
            if proof is None or (of_outputs := proof.follow(analysis, marks, tokens)) is None:
                analysis.start_again()
                of_outputs = _follow_all(prepared.program, analysis, marks, padding)
            shared = [self._shared(each) if highest(only_differing(each)) else None for each in of_outputs]
            return _judge(graph, analysis, shared, padding, tokens), analysis.consulted
        except Read as read:
            return str(read), analysis.consulted
        finally:
            analysis.close()


def _follow_all(
    program: Program, analysis: Analysis, marks: dict[int, Tensor], padding: Padding | None
) -> list[Tensor]:
    """Follows the marks through every call of a graph, and returns those of its outputs."""
    analysis.follow(marks)
    outputs = map_arg(program.outputs, analysis.stand_in)
    for output in outputs if padding is not None and analysis.flow.has_hidden_keys else ():
        is_real = ~padding.is_skipped.unsqueeze(-1)  # type: ignore[union-attr]
        is_by_token = isinstance(output, Tensor) and output.shape[:-1] == is_real.shape[:-1]
        if is_by_token and (has(analysis.flow.marks(output), DIFFERS) & is_real).any():
            raise Read("a block that mixes them into real positions")
    return [analysis.flow.marks(output) for output in outputs]


def _judge(
    graph: BlockGraph, analysis: Analysis, marks: list[Tensor | None], padding: Padding | None, tokens: int | None
) -> Verdict | str:
    if padding is None or tokens is None:
        return Verdict(marks)
    if not analysis.flow.has_hidden_keys:  # Without that, nothing shows that these rows are padding.
        return "no attention that hides them"
    if (run_packed := _prepared[graph].packer.pack(analysis, padding, tokens)) is None:
        return "no row-wise operator to spare"
    return Verdict(marks, padding, run_packed)


class Skipped:
    """Says how the blocks with one verdict skipped rows. A checkpoint keeps this for its recomputation."""

    def __init__(self, graph: BlockGraph, verdict: Verdict, hiding: float) -> None:
        self._graph, self._verdict, self._hiding = graph, verdict, hiding
        self._of_other_graphs: dict[BlockGraph, Verdict | None] = {}
        self.was_read = False

    def _verdict_for(self, graph: BlockGraph, inputs: Sequence[Any]) -> Verdict | None:
        """A reentrant checkpoint's recomputation has a graph of its own, with gradients. It may skip the same rows."""
        if not self.was_read and graph not in self._of_other_graphs:
            with compat.without_overrides():
                verdict = Verdicts(self._hiding).on(graph, inputs, Shadows())[0]
                ours, theirs = self._verdict.padding, verdict and verdict.padding
                is_alike = ours and theirs and ours.is_skipped.equal(theirs.is_skipped)
            self._of_other_graphs[graph] = verdict if is_alike else None
        return None if self.was_read else self._of_other_graphs[graph]

    def recompute(self, graph: BlockGraph, inputs: Sequence[Any]) -> Any:
        verdict = self._verdict if graph is self._graph else self._verdict_for(graph, inputs)
        if verdict is None or verdict.run_packed is None:
            return graph.run(*inputs)
        generator = torch.get_rng_state() if self.was_read else None
        outputs = verdict.run_packed(*inputs)
        if generator is not None:  # The packed run has saved what the forward pass did, and what follows needs more.
            torch.set_rng_state(generator)
            return call_unsaved(partial(graph.run, *inputs))
        # A non-reentrant checkpoint sets hooks, and only takes the saved tensors. No gradient goes through its results.
        if graph is not self._graph or compat.top_saved_tensors_hooks(True) is None:
            for output, marks in zip(outputs, verdict.marks, strict=True):
                if marks is not None and output.grad_fn is not None:
                    guard_gradient(output.grad_fn, output.output_nr, marks, self.is_diverted)
        return outputs

    def is_diverted(self) -> bool:
        """Says whether a replay's graph will take the gradients that reach skipped rows."""
        return self.was_read and bool(compat.is_whole_backward_pass())
