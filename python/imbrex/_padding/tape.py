"""Records what is computed from skipped rows, so that it can be computed again from full ones.

The model's own code cannot be run twice, since it has hooks, caches and counters. So only the marked tensors are
replayed. Each Python object that stood for one is then given the new result, with its views and its place in autograd's
graph. Whoever holds that object, a local variable or a hook's list, goes on as if nothing had been skipped. A result
with no marks is right already, and stays as it is.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import GradientEdge, get_gradient_edge

from imbrex import _torch_compat as compat
from imbrex._eager.replay import Ambient, call_unsaved
from imbrex._fused_loss.lazy_logits import LazyLogits
from imbrex._padding.flow import Flow
from imbrex._padding.marks import DIFFERS, Read, Shadow, has, layout_of, storage_of
from imbrex._runtime.calls import map_tensors, tensors_in

UNSEEN_VIEW = "a view that was made out of PyTorch's sight"


class Repeatable:
    """A function, with the state that the thread is in now. The layers that share a graph share one of these."""

    def __init__(self, func: Callable[..., Any], has_gradients: bool) -> None:
        self._func, self._ambient = func, Ambient()
        self._has_gradients, self._is_inference = has_gradients, torch.is_inference_mode_enabled()
        self._autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def __call__(self, args: Any, kwargs: dict[str, Any]) -> Any:
        with (
            torch.inference_mode(self._is_inference),
            torch.set_grad_enabled(self._has_gradients),
            torch.autocast("cpu", *self._autocast),
        ):
            return self._ambient.call(self._func, *args, **kwargs)


class _Result:
    """What has to be known of a result even after Python has let go of it.

    It stands for the result among a later call's arguments, so that the tape keeps no result alive.
    """

    def __init__(self, tensor: Tensor, shadow: Shadow, is_view: bool, sources: list["_Result"]) -> None:
        self.tensor, self.shadow, self.is_view, self.sources = weakref.ref(tensor), shadow, is_view, sources
        self.layout = shadow.first_layout if shadow.first() is tensor else layout_of(tensor)
        self.edge = tensor.grad_fn, tensor.output_nr

    def differs(self) -> Tensor:
        return has(self.shadow.at(self.layout), DIFFERS)


class Entry:
    """A call, with the state of the random generator before it. `sources` are the results among its arguments."""

    def __init__(self, function: Repeatable, arguments: Any, sources: list[_Result]) -> None:
        self.function, self.arguments, self.sources = function, arguments, sources
        self.generator = torch.default_generator.get_state()
        self.results: dict[int, _Result] = {}  # They go by their places among the tensors that the call returns.

    def replay(self, values: dict[_Result, Tensor]) -> None:
        torch.set_rng_state(self.generator)
        tensors = tensors_in(self.function(*map_tensors(values.__getitem__, self.arguments, kind=_Result)))
        values.update({result: tensors[place] for place, result in self.results.items()})


def _divert(number: int, differs: Tensor, edge: GradientEdge, gradients: tuple[Tensor | None, ...]) -> Any:
    """Sends an old result's gradient through the new graph, if it reaches an element that the old one cannot serve.

    An autograd.Function that had begun before the replay is tied to the old graph for good. This works under
    `backward` only, as a reentrant checkpoint does. Under `torch.autograd.grad`, the blocks' guard raises an error.
    """
    gradient = gradients[number]
    if gradient is None or not compat.is_whole_backward_pass() or not (gradient.ne(0) & differs).any():
        return None
    torch.autograd.backward([edge], [gradient], retain_graph=True, create_graph=torch.is_grad_enabled())
    return tuple(torch.zeros_like(gradient) if at == number else each for at, each in enumerate(gradients))


class Tape:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._entries: list[Entry] = []
        self._in_shadow: dict[Shadow | None, list[_Result]] = {}
        self._constants: set[UntypedStorage | None] = set()  # The tensors that the entries hold use these.
        self._searched = 0  # So many entries have been searched for those.
        self._ended: set[_Result] = set()  # These have gone into a result with no marks, which has a gradient.

    def _result_of(self, tensor: Tensor, shadow: Shadow | None) -> _Result | None:
        for result in self._in_shadow[shadow] if shadow in self._in_shadow else ():  # noqa: SIM401
            if result.tensor() is tensor:
                return result
        return None

    def _results(self) -> list[_Result]:
        return [result for entry in self._entries for result in entry.results.values()]

    def follows(self, tensor: Tensor) -> bool:
        return self._result_of(tensor, self._flow.shadows.find(tensor)) is not None

    def depends_on(self, tensor: Tensor) -> bool:
        """Says whether a change to this tensor would spoil a replay."""
        held = tensors_in([entry.arguments for entry in self._entries[self._searched :]])
        self._constants.update(map(storage_of, held))
        self._searched = len(self._entries)
        return storage_of(tensor) in self._constants

    def marked_edges(self) -> set[Any]:
        """Returns the places in autograd's graph of the results that differ from stock's."""
        return {result.edge for result in self._results() if result.edge[0] is not None and result.differs().any()}

    def record(self, function: Repeatable, args: Any, kwargs: Any, written: list[Tensor]) -> Callable[[Any], None]:
        """Notes a call before it is made. Returns the function that notes its results, once they have their marks."""
        operands, shadows = tensors_in((args, kwargs)), self._flow.shadows
        # An exact operand is kept as it is, unless it is written to, or the call only takes a view of it.
        needed = [*filter(shadows.differs_anywhere, operands)] or ([] if written else [*filter(self.follows, operands)])
        sources: dict[int, Any] = {id(each): self._result_of(each, shadows.find(each)) for each in (*needed, *written)}
        if None in sources.values():
            raise Read(UNSEEN_VIEW)
        arguments = map_tensors(lambda tensor: sources.get(id(tensor), tensor), (args, kwargs))
        entry, storages = Entry(function, arguments, [*sources.values()]), {id(t): storage_of(t) for t in operands}

        def note(outputs: Any) -> None:
            for place, tensor in enumerate(tensors_in(outputs)):
                if (shadow := shadows.find(tensor)) and id(tensor) not in storages and not self.follows(tensor):
                    self.add_result(entry, place, tensor, shadow, is_view=shadow.storage in storages.values())
                if tensor.requires_grad and not shadows.differs_anywhere(tensor):
                    self.add_end(entry)
            for tensor in written:
                sources[id(tensor)].edge = tensor.grad_fn, tensor.output_nr
            if written and not entry.results:
                self._entries.append(entry)

        return note

    def record_graph(self, function: Repeatable, inputs: Sequence[Any], marked: dict[int, Shadow]) -> Entry:
        """Notes a run of a graph, which changes no input. The caller adds the results to the entry.

        `marked` has the shadows of the inputs with marks, by their places.
        """
        arguments, sources = [*inputs], []
        for place in marked:
            if (result := self._result_of(inputs[place], marked[place])) is not None:
                arguments[place] = result
                sources += [result]
            elif self._flow.shadows.differs_anywhere(inputs[place]):
                raise Read(UNSEEN_VIEW)
        return Entry(function, (arguments, {}), sources)

    def add_result(self, entry: Entry, place: int, tensor: Tensor, shadow: Shadow, is_view: bool) -> None:
        """An entry goes onto the tape with its first result."""
        self._entries += [] if entry.results else [entry]
        result = entry.results[place] = _Result(tensor, shadow, is_view, entry.sources)
        self._in_shadow[shadow] = [result, *self._in_shadow[shadow]] if shadow in self._in_shadow else [result]

    def add_end(self, entry: Entry) -> None:
        """Notes that the call has given an exact result with a gradient."""
        self._ended.update(entry.sources)

    def _feeding_ends(self) -> set[_Result]:
        results = set(self._ended)
        for result in reversed(self._results()):
            results.update(result.sources if result in results else ())
        return results

    def replay(self, is_call_over: bool) -> None:
        """Once the call is over, a result that an exact one came from gets the new values but stays in the old graph.

        A token classifier's loss is such an exact result, and the caller may ask for its gradient by the logits.
        """
        values: dict[_Result, Tensor] = {}
        with compat.outside_transforms():
            generator = torch.get_rng_state()
            try:
                for entry in self._entries:
                    call_unsaved(partial(entry.replay, values))
            finally:
                torch.set_rng_state(generator)
            with compat.without_overrides():
                staying, taken = self._feeding_ends() if is_call_over else set(), set()
                for result in self._results():
                    if id(new := values[result]) not in taken and (differs := result.differs()).any():
                        taken.add(id(new))
                        _replace(result, new, differs, stays=result in staying)


def _replace(result: _Result, new: Tensor, differs: Tensor, stays: bool) -> None:
    old, shadow = result.tensor(), result.shadow
    if isinstance(old, LazyLogits):
        old.result = new
        return
    # A checkpoint may have saved the old memory as its input. That of lazy logits has no address.
    if shadow.storage is not None and not result.is_view and not shadow.is_lazy:
        with torch.inference_mode():
            torch.empty(0, dtype=new.dtype, device="cpu").set_(shadow.storage, *result.layout[1:]).copy_(new)
    edge = result.edge if old is None or old.grad_fn is None else (old.grad_fn, old.output_nr)
    if edge[0] is not None and new.requires_grad:
        divert = partial(_divert, edge[1], differs, get_gradient_edge(new))
        with suppress(RuntimeError):  # PyTorch 2.11 frees a Function's node with its result. No gradient can come then.
            edge[0].register_prehook(divert)
    if old is not None and not stays and old.requires_grad == new.requires_grad and compat.swap_tensors is not None:
        compat.swap_tensors(old, new)
