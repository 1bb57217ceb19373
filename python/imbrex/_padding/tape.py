"""Records what is computed from skipped rows, so that it can be computed again from full ones.

The model's own code cannot be run twice, since it has hooks, caches and counters. So only the tensors are replayed.
Each Python object that stood for an old result is then given the new one, with its values, its views and its place in
autograd's graph. Whoever holds that object, a local variable or a hook's list, goes on as if nothing had been skipped.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from imbrex import _torch_compat as compat
from imbrex._eager.lazy_logits import LazyLogits
from imbrex._eager.replay import Ambient, call_unsaved
from imbrex._padding.marks import storage_of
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
        args, kwargs = _filled(self.arguments, values)
        torch.set_rng_state(self._generator)
        with (
            torch.inference_mode(self._is_inference),
            torch.set_grad_enabled(self._has_gradients),
            torch.autocast("cpu", *self._autocast),
        ):
            results = tensors_in(self._ambient.call(self.func, *args, **kwargs))
        values.update({slot: result for slot, result in zip(self.slots, results, strict=True) if slot is not None})


def _filled(value: Any, values: dict[int, Tensor]) -> Any:
    return map_tensors(lambda slot: values[slot.number], value, kind=_Slot)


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
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._slots = WeakIdKeyDictionary()
        self._results: list[tuple[weakref.ref[Tensor], bool]] = []  # Each says whether it made its own storage.
        self._constants: set[int] = set()  # These are the storages of the other tensors that the entries hold.

    def follows(self, tensor: Tensor) -> bool:
        return tensor in self._slots

    def depends_on(self, tensor: Tensor) -> bool:
        """Says whether a change to this tensor would spoil a replay."""
        return id(storage_of(tensor)) in self._constants

    def drop(self, tensor: Tensor, with_views: bool) -> None:
        """Leaves an exact result as it is in a replay, since something that the tape cannot repeat has used it."""
        storage = storage_of(tensor)
        for each in [t for t in self._slots if storage_of(t) is storage] if with_views else [tensor]:
            self._slots.pop(each, None)

    def record(self, func: Any, args: Any, kwargs: Any, has_gradients: bool) -> Callable[[Any], None]:
        """Notes a call before it is made. Returns the function that notes its results."""

        def stored(tensor: Tensor) -> Any:
            if tensor in self._slots:
                return _Slot(self._slots[tensor])
            self._constants.add(id(storage_of(tensor)))
            return tensor

        entry = _Entry(func, map_tensors(stored, (args, kwargs)), has_gradients)
        operands = tensors_in((args, kwargs))
        given, storages = set(map(id, operands)), {id(storage_of(tensor)) for tensor in operands}

        def note(results: Any) -> None:
            self._entries.append(entry)
            for result in tensors_in(results):
                is_new = id(result) not in given and result not in self._slots
                entry.slots.append(len(self._results) if is_new else None)
                if is_new:
                    self._slots[result] = len(self._results)
                    self._results.append((weakref.ref(result), id(storage_of(result)) not in storages))

        return note

    def replay(self, differs: Callable[[Tensor], Tensor]) -> None:
        """`differs` gives flags for the elements of an old result that are not stock's."""
        values: dict[int, Tensor] = {}
        with compat.outside_transforms():
            generator = torch.get_rng_state()
            try:
                for entry in self._entries:
                    call_unsaved(partial(entry.replay, values))
            finally:
                torch.set_rng_state(generator)
            with compat.without_overrides():
                taken: set[int] = set()
                for slot, (reference, is_owner) in enumerate(self._results):
                    if (old := reference()) is not None and id(new := values[slot]) not in taken:
                        taken.add(id(new))
                        self._replace(old, new, is_owner, differs(old))

    def _replace(self, old: Tensor, new: Tensor, is_owner: bool, differs: Tensor) -> None:
        if isinstance(old, LazyLogits):
            old.result = new
            return
        if is_owner:  # A checkpoint may have saved the old tensor as its input.
            with torch.inference_mode(old.is_inference()):
                old.data.copy_(new.data)
        if old in self._slots and old.requires_grad == new.requires_grad and compat.swap_tensors is not None:
            if old.grad_fn is not None and differs.any():
                old.grad_fn.register_prehook(partial(_divert, old.output_nr, differs, get_gradient_edge(new)))
            compat.swap_tensors(old, new)
