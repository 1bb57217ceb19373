"""Says when tensors that are not yet filled have to be, because something that PyTorch does not show may read them.

That is before an autograd.Function returns, and before a call of an extension or of compiled code. A profile function
is told of all three.
"""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from imbrex import _torch_compat as compat
from imbrex._runtime.calls import may_read_memory

_PASSES = "forward", "backward"


def _is_in_pass_of_function() -> bool:
    """Says whether the innermost function with the name of a pass is a static one, as a Function's are."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name not in _PASSES:
        frame = frame.f_back
    if frame is None or frame.f_globals is vars(torch.autograd):
        return False
    return frame.f_code.co_varnames[:1] != ("self",)


class Watch(threading.local):
    def __init__(self, fill_all: Callable[[], None]) -> None:
        self._fill_all = fill_all

    def begin(self) -> bool:
        """Returns false if it cannot watch: outside a Function, or while a profiler has the place for that."""
        if (function := sys.getprofile()) is not None:
            return bool(function == self._on_event)
        if can_watch := _is_in_pass_of_function():
            sys.setprofile(self._on_event)
        return can_watch

    @compat.never_compiled(nor_callees=True)
    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if (
            (event == "return" and frame.f_code.co_name in _PASSES)
            or (event == "call" and frame.f_code.co_name == compat.COMPILED_ENTRY)
            or (event == "c_call" and may_read_memory(function.__module__ or "torch", function.__name__))
        ):
            sys.setprofile(None)
            self._fill_all()
