"""Decides which calls imbrex may take, given that a checkpoint may compute them again in the backward pass.

Both runs must save the same tensors and draw the same dropout masks, so a call is ours only if it will be ours again.
That is plain for a call with no checkpoint between it and the optimised module that it is in: whatever repeats the
call enters that module again. Where something has begun since that entry, it depends on what:

- A non-reentrant checkpoint of PyTorch's is given a `Record`, from which its recomputation switches imbrex on.
- An autograd.Function, such as a reentrant checkpoint, gets a hook that takes the draws of its backward pass.
- Hooks on saved tensors may be another library's checkpoint, so the calls under them stay with stock.
"""

import threading
from collections import Counter, defaultdict
from enum import IntEnum
from types import CodeType
from typing import Any, NamedTuple

from imbrex import _torch_compat as compat
from imbrex._runtime.open_functions import has_function_begun

RECORD = "imbrex_record"  # A checkpoint's pack hook, or a Function's context, keeps its Record under this name.


class Reach(IntEnum):
    """Says which of the calls that autograd records, or that draw random numbers, are ours."""

    NONE = 0
    DRAWS = 1
    ALL = 2


class Record:
    """Holds what a checkpoint's recomputation has to know of its forward pass."""

    def __init__(self, reach: Reach = Reach.NONE) -> None:
        self.reach = reach
        self._notes: defaultdict[int, list[dict[str, Any]]] = defaultdict(list)
        self.rewind()
        self.is_repeating = False

    def rewind(self) -> None:
        self.is_repeating = True
        self.backward_pass, self._calls = compat.backward_pass_id(), Counter[int]()

    def next_notes(self, module: object) -> dict[str, Any]:
        """Returns the notes on a module's next call: empty ones in the forward pass, and the same ones afterwards."""
        key = id(module)
        notes, number = self._notes[key], self._calls[key]
        self._calls[key] += 1
        if number == len(notes):
            notes.append({})
        return notes[number]


def record_of(hooks: Any) -> Record | None:
    return None if hooks is None else getattr(hooks[0], RECORD, None)


def only_offload(hooks: Any) -> bool:
    """Says whether they are PyTorch's own for moving saved tensors to the host, which recompute nothing."""
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.autograd.graph"


class Scope(NamedTuple):
    """The state in which an optimised module, or a recomputation, was entered."""

    hooks: Any  # The hooks on saved tensors, which a non-reentrant checkpoint sets.
    backward_pass: int
    in_function: bool  # It is in the forward pass of an autograd.Function, which a reentrant checkpoint is.
    entry: CodeType | None  # The function that entered it.
    most: Reach = Reach.ALL
    fuses_loss: bool = False  # The element-wise calls in other libraries' Functions become formulas.
    takes_any_layer: bool = False  # No linear layer, nor an expert's, is left to stock for being small.

    @classmethod
    def here(
        cls, entry: CodeType | None, most: Reach = Reach.ALL, fuses_loss: bool = False, takes_any_layer: bool = False
    ) -> "Scope":
        hooks = compat.top_saved_tensors_hooks(True)
        return cls(hooks, compat.backward_pass_id(), is_in_function(), entry, most, fuses_loss, takes_any_layer)

    def reach(self) -> Reach:
        if compat.backward_pass_id() != self.backward_pass:
            return Reach.NONE
        reach, hooks = self.most, compat.top_saved_tensors_hooks(True)
        if hooks != self.hooks:
            record = record_of(hooks)
            reach = min(reach, record.reach if record else Reach.DRAWS if only_offload(hooks) else Reach.NONE)
        return min(reach, Reach.DRAWS) if has_function_begun() else reach

    def covers_call(self) -> bool:
        return self.reach() is Reach.ALL


class _OfThread(threading.local):
    scope: Scope | None = None  # It is None while stock has all calls.
    stands_aside = False  # A module's whole call is left to stock.
    is_small = False  # It is a step of inference that `small_inference.py` runs.
    took_matmul = False  # The mode has taken a matmul in such a step.


of_thread = _OfThread()


def is_in_function() -> bool:
    """Says whether this is the forward pass of an autograd.Function."""
    return has_function_begun() or (of_thread.scope is not None and of_thread.scope.in_function)


def is_in_checkpoint() -> bool:
    return is_in_function() or compat.top_saved_tensors_hooks(True) is not None or compat.backward_pass_id() != -1
