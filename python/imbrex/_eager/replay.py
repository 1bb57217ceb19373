"""Lets a call be repeated later, and on any thread, with imbrex as it was the first time. Checkpoints need that."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from imbrex import _torch_compat as compat
from imbrex._eager.mode import active_mode, current_scope, new_mode
from imbrex._eager.scope import RECORD, Reach, Record, Scope, is_in_function, of_thread, only_offload, record_of
from imbrex._runtime import precision
from imbrex._runtime.native import native
from imbrex._runtime.open_functions import open_functions
from imbrex._runtime.steps import setting


class Ambient:
    """What decides how imbrex treats this thread's calls at the moment: which it takes, and in what precision."""

    def __init__(self) -> None:
        scope = current_scope()
        self.is_on, self.reach = scope is not None, Reach.NONE if scope is None else scope.reach()
        self._fuses_loss = scope is not None and scope.fuses_loss
        self._of_block, self._of_module = precision.precision_of_caller(), precision.of_thread.of_module

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        steps = [
            setting(of_thread, "scope", Scope.here(Ambient.call.__code__, self.reach, self._fuses_loss)),
            setting(precision.of_thread, "of_module", self._of_module),
            *precision.entering_block(self._of_block),
        ]
        if self.is_on and active_mode() is None:
            steps += new_mode()[1]
        return native.call_between(steps, function, args, kwargs)


def _on_checkpoint(pack_hook: Any, recompute: Callable[..., None]) -> Callable[..., None]:
    ambient = Ambient()
    setattr(pack_hook, RECORD, record := Record(ambient.reach))

    def recompute_alike(*args: Any) -> None:
        record.rewind()
        setattr(compat.top_saved_tensors_hooks(True)[0], RECORD, record)
        ambient.call(recompute, *args)

    return recompute_alike


def watch_checkpoints() -> None:
    compat.watch_checkpoints(_on_checkpoint)


def _innermost_record() -> Record | None:
    if not torch.is_grad_enabled() and is_in_function():
        return next((vars(context).setdefault(RECORD, Record()) for context in open_functions()), None)
    if (hooks := compat.top_saved_tensors_hooks(True)) is not None:
        return record_of(hooks)
    record: Record | None = getattr(node, RECORD, None) if (node := compat.running_node()) else None
    if record is not None and record.backward_pass != compat.backward_pass_id():
        record.rewind()
    return record


def notes_on_call(module: nn.Module) -> dict[str, Any]:
    """Returns a place for the choices that are made in this call of a module. Its recomputation gets them back.

    Only the innermost checkpoint keeps them. An outer one needs the same values, but not the same saved tensors.
    """
    record = _innermost_record()
    return {} if record is None else record.next_notes(module)


def is_recomputing() -> bool:
    """Says whether the innermost checkpoint is repeating its forward pass."""
    record = _innermost_record()
    return record is not None and record.is_repeating


def is_recomputed_alike() -> bool:
    """Says whether a recomputation of what runs now, should there be one, will either get its notes or need none."""
    hooks = compat.top_saved_tensors_hooks(True)
    return hooks is None or record_of(hooks) is not None or only_offload(hooks) or not torch.is_grad_enabled()


def call_unsaved(function: Callable[..., Any]) -> Any:
    """Calls it where no open checkpoint sees what it saves, since the recomputation will not make this call."""
    if compat.top_saved_tensors_hooks(True) is None:
        return function()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        return function()
