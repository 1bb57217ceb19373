"""Records what is computed from skipped rows, so that it can be computed again from full ones.

The model's own code cannot be run twice, since it has hooks, caches and counters. So only the marked tensors are
replayed. Each Python object that stood for one is then given the new result, with its views and its place in autograd's
graph. Whoever holds that object, a local variable or a hook's list, goes on as if nothing had been skipped. A result
with no marks is right already, and stays as it is.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from imbrex import _torch_compat as compat
from imbrex._eager.replay import Ambient, call_unsaved
from imbrex._fused_loss.lazy_logits import LazyLogits
from imbrex._padding.flow import Flow
from imbrex._padding.marks import DIFFERS, has, storage_of
from imbrex._runtime.calls import map_tensors, tensors_in


class _Slot(NamedTuple):
    """Stands for a recorded result among a later call's arguments, so that the tape keeps no result alive."""

    number: int


class _Entry:
    """A call, with the state of the thread and of the random generator before it."""

    def __init__(self, func: Callable[..., Any], arguments: Any, has_gradients: bool) -> None:
        self.func, self.arguments, self.slots = func, arguments, list[int | None]()
        self._ambient, self._generator = Ambient(), torch.get_rng_state()
        self._has_gradients, self._is_inference = has_gradients, torch.is_inference_mode_enabled()
        self._autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def replay(self, values: dict[int, Tensor]) -> None:
        args, kwargs = map_tensors(lambda slot: values[slot.number], self.arguments, kind=_Slot)
        torch.set_rng_state(self._generator)
        with (
            torch.inference_mode(self._is_inference),
            torch.set_grad_enabled(self._has_gradients),
            torch.autocast("cpu", *self._autocast),
        ):
            results = tensors_in(self._ambient.call(self.func, *args, **kwargs))
        values.update({slot: result for slot, result in zip(self.slots, results, strict=True) if slot is not None})


class _Result:
    """What has to be known of a result even after Python has let go of it."""

    def __init__(self, tensor: Tensor, flow: Flow, is_view: bool, sources: list[int]) -> None:
        self.tensor, self.is_view, self.sources = weakref.ref(tensor), is_view, sources
        self.shadow = weakref.ref(flow.shadows.find(tensor))
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.update(tensor, flow)

    def update(self, tensor: Tensor, flow: Flow) -> None:
        self.marks = flow.marks(tensor)  # It is a view, and so follows later writes.
        self.edge = None if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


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
        self._entries: list[_Entry] = []
        self._slots = WeakIdKeyDictionary()
        self._results: list[_Result] = []
        self._constants: set[int] = set()  # These are the storages of the other tensors that the entries hold.
        self._ended: set[int] = set()  # These slots have gone into a result with no marks, which has a gradient.

    def follows(self, tensor: Tensor) -> bool:
        return tensor in self._slots

    def depends_on(self, tensor: Tensor) -> bool:
        """Says whether a change to this tensor would spoil a replay."""
        return id(storage_of(tensor)) in self._constants

    def marked_edges(self) -> set[Any]:
        """Returns the places in autograd's graph of the results that differ from stock's."""
        return {result.edge for result in self._results if has(result.marks, DIFFERS).any()} - {None}

    def record(
        self, func: Any, args: Any, kwargs: Any, *, written: list[Tensor], has_gradients: bool
    ) -> Callable[[Any], None]:
        """Notes a call before it is made. Returns the function that notes its results, once they have their marks."""
        operands, flow = tensors_in((args, kwargs)), self._flow
        followed = [tensor for tensor in operands if type(tensor) is not nn.Parameter and tensor in self._slots]
        # An exact operand is kept as it is, unless it is written to, or the call only takes a view of it.
        needed = [tensor for tensor in followed if flow.any_differs(tensor)] or ([] if written else followed)
        slots = {id(tensor): self._slots[tensor] for tensor in (*needed, *written)}
        arguments = map_tensors(
            lambda tensor: _Slot(slots[id(tensor)]) if id(tensor) in slots else tensor, (args, kwargs)
        )
        entry, storages = _Entry(func, arguments, has_gradients), {id(t): id(storage_of(t)) for t in operands}

        def note(outputs: Any) -> None:
            results = tensors_in(outputs)
            for result in results:
                is_new = flow.shadows.covers(result) and id(result) not in storages and result not in self._slots
                entry.slots.append(len(self._results) if is_new else None)
                if is_new:
                    self._slots[result], is_view = len(self._results), id(storage_of(result)) in storages.values()
                    self._results.append(_Result(result, flow, is_view, sources=list(slots.values())))
                if result.requires_grad and not flow.any_differs(result):
                    self._ended.update(slots.values())
            for tensor in written:
                self._results[slots[id(tensor)]].update(tensor, flow)
            if written or any(slot is not None for slot in entry.slots):
                self._entries.append(entry)
                self._constants.update(storage for key, storage in storages.items() if key not in slots)

        return note

    def _feeding_ends(self) -> set[int]:
        slots = set(self._ended)
        for slot in reversed(range(len(self._results))):
            slots.update(self._results[slot].sources if slot in slots else ())
        return slots

    def replay(self, is_call_over: bool) -> None:
        """Once the call is over, a result that an exact one came from gets the new values but stays in the old graph.

        A token classifier's loss is such an exact result, and the caller may ask for its gradient by the logits.
        """
        values: dict[int, Tensor] = {}
        with compat.outside_transforms():
            generator = torch.get_rng_state()
            try:
                for entry in self._entries:
                    call_unsaved(partial(entry.replay, values))
            finally:
                torch.set_rng_state(generator)
            with compat.without_overrides():
                staying, taken = self._feeding_ends() if is_call_over else set(), set()
                for slot, result in enumerate(self._results):
                    if id(new := values[slot]) not in taken and (differs := has(result.marks, DIFFERS)).any():
                        taken.add(id(new))
                        _replace(result, new, differs, stays=slot in staying)


def _replace(result: _Result, new: Tensor, differs: Tensor, stays: bool) -> None:
    old, shadow = result.tensor(), result.shadow()
    if isinstance(old, LazyLogits):
        old.result = new
        return
    # A checkpoint may have saved the old memory as its input. That of lazy logits has no address.
    if shadow is not None and not result.is_view and not shadow.is_lazy:
        with torch.inference_mode():
            torch.empty(0, dtype=new.dtype, device="cpu").set_(shadow.storage, *result.layout).copy_(new)
    edge = result.edge if old is None or old.grad_fn is None else (old.grad_fn, old.output_nr)
    if edge is not None and new.requires_grad:
        divert = partial(_divert, edge[1], differs, get_gradient_edge(new))
        with suppress(RuntimeError):  # PyTorch 2.11 frees a Function's node with its result. No gradient can come then.
            edge[0].register_prehook(divert)
    if old is not None and not stays and old.requires_grad == new.requires_grad and compat.swap_tensors is not None:
        compat.swap_tensors(old, new)
