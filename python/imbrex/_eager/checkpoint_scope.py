"""Decides whether a call will be treated alike when a checkpoint computes it again.

A recomputation runs in the backward pass, where imbrex is on only inside optimised modules. Both runs must save the
same tensors and draw the same masks. So a call is ours only if no checkpoint has begun since the innermost optimised
module was entered: then whatever repeats the call also repeats that entry.
"""

import sys
import threading
from collections import OrderedDict
from types import CodeType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from imbrex import _torch_compat as compat

_MOST_DRAWS = 4096


class Scope(NamedTuple):
    """The state in which an optimised module was entered."""

    hooks: Any  # on saved tensors, which one kind of checkpoint sets
    backward_pass: int
    in_function: bool  # in the forward pass of an autograd.Function, which the other kind is
    entry: CodeType | None  # of the function that entered it
    padding: Any = None  # of the block that it is in, if no checkpoint has begun since

    def is_current(self) -> bool:
        """An entry switches forward-mode differentiation back on, so that one more Function shows."""
        return (
            (compat.is_forward_ad_enabled() or torch.is_inference_mode_enabled())
            and compat.top_saved_tensors_hooks(True) == self.hooks
            and compat.backward_pass_id() == self.backward_pass
        )

    def covers_call(self) -> bool:
        """Without gradients, a checkpoint sets no hooks. It will when an outer one computes it again."""
        return self.is_current() and (torch.is_grad_enabled() or not has_checkpoint_frame(self.entry))


def has_checkpoint_frame(since: CodeType | None) -> bool:
    frame, checkpoints = sys._getframe(), vars(torch.utils.checkpoint)
    while frame.f_back is not None and frame.f_code is not since:
        if frame.f_globals is checkpoints:
            return True
        frame = frame.f_back
    return False


NO_MODULE = Scope(None, -2, False, None)  # covers no call


class _OfThread(threading.local):
    scope: Scope | None = None  # None while stock has all calls
    stands_aside = False


of_thread = _OfThread()


def is_in_function() -> bool:
    if not compat.is_forward_ad_enabled():
        return not torch.is_inference_mode_enabled()
    return of_thread.scope is not None and of_thread.scope.in_function


def is_in_checkpoint() -> bool:
    return is_in_function() or compat.top_saved_tensors_hooks(True) is not None or compat.backward_pass_id() != -1


# Whether each recent draw in a Function's forward pass was ours, by the generator's state, which a checkpoint restores.
_draws: OrderedDict[int, bool] = OrderedDict()


def check_draw(device: torch.device, is_ours: bool) -> None:
    """Code may take another path when it is computed again, such as to checkpoint only if gradients are on."""
    in_function, in_backward = is_in_function(), compat.backward_pass_id() != -1
    if not (in_function or _draws) or device.type not in ("cpu", "cuda"):
        return
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    with compat.without_overrides():
        key = hash(tuple(state.view(torch.int32).tolist()))
    was_ours = _draws.pop(key, is_ours)
    if in_backward and was_ours != is_ours:
        raise RuntimeError(
            "imbrex cannot draw the same dropout mask again: a checkpointed function is nested in a reentrant one"
            " only in one of its two runs. Checkpoint a module instead of a function, or pass use_reentrant=False."
        )
    if in_function:
        _draws[key] = is_ours
        if len(_draws) > _MOST_DRAWS:
            _draws.popitem(last=False)
