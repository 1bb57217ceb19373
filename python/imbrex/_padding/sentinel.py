"""Notices the uses of a tensor that a `TorchFunctionMode` is not shown.

TorchScript and C++ extensions call operators from outside Python. A dispatch mode sees them all, but makes each one
slower. So this one is switched on only once rows are marked, and steps aside for every call that the observer has seen.

Another thread has modes of its own, and an extension or a DLPack capsule can read memory with no operator at all. But
each takes a call from this thread first, which a profile function is told of just before it is made. That function
is not shown the arguments, so such a call counts as a read of everything. Nor is it told of Cython's or nanobind's
calls, so a Python function that could make one counts too.
"""

import queue
import sys
import threading
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

import torch

from imbrex import _torch_compat as compat
from imbrex._padding.extensions import READS_MEMORY, extension_in_reach, extension_in_result
from imbrex._runtime.calls import may_read_memory
from imbrex._runtime.modes import Observer, OwnDispatchMode, active_observer
from imbrex._runtime.native import native
from imbrex._runtime.steps import Step, setting

_OTHER_THREAD = "a call that may hand them to another thread"
_QUEUE_PUT = queue.Queue.put.__code__  # Its item can be taken before it touches a lock of the kind below.
_WAKING_TYPES = {type(threading.Lock()), queue.SimpleQueue}  # Events, conditions, futures and pools are built on these.
_WAKING_FUNCTIONS = "start_new_thread", "start_joinable_thread", "sleep", "fork"


@cache
def _reader_named(module: str, name: str) -> str:
    """Returns the reader that a function written in C may be, or "" if it can only use a tensor through the modes."""
    if may_read_memory(module, name):
        return READS_MEMORY.format(f"{module}.{name}")
    return _OTHER_THREAD if name in _WAKING_FUNCTIONS else ""


class Sentinel(OwnDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, observer: Observer, watches_calls: bool, caller: CodeType) -> None:
        super().__init__()
        self._caller = caller  # This code has called the model, so the frames beyond its own are not watched.
        self.observer: Observer | None = observer
        self._watches_calls, self.has_begun = watches_calls, False
        self.was_blind = False  # It was to watch the calls, but a profiler had taken the place for that.
        self.away: Step = partial(compat.pop_dispatch_mode, None), partial(compat.push_dispatch_mode, self)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def is_on_top(self) -> bool:
        return bool(count := compat.dispatch_mode_count()) and compat.dispatch_mode_at(count - 1) is self

    def reader_on_stack(self) -> str:
        """Returns an extension that the model's running functions may call later, or "". They began unwatched."""
        frame = sys._getframe() if self._watches_calls else None
        while frame is not None and frame.f_code is not self._caller:
            if reader := extension_in_reach(frame, has_begun=True):
                return reader
            frame = frame.f_back
        return ""

    def begin(self) -> None:
        self.has_begun = True
        compat.push_dispatch_mode(self)
        if self._watches_calls and sys.getprofile() is None:
            sys.setprofile(self._on_event)

    def end(self) -> None:
        self.observer = None
        self.was_blind = self._watches_calls and not self._has_profile_function()
        self.stop_watching_calls()
        if self.is_on_top():
            compat.pop_dispatch_mode(None)

    def _has_profile_function(self) -> bool:
        return getattr(sys.getprofile(), "__self__", None) is self

    def stop_watching_calls(self) -> None:
        if self._has_profile_function():
            sys.setprofile(None)

    @compat.never_compiled(nor_callees=True)
    def _on_event(self, frame: FrameType, event: str, subject: Any) -> None:
        """The `subject` is the C function that is about to be called, or the result that a Python one returns."""
        # The observer is off its stack while it handles a call, and in a traced block. No search is needed then.
        if (observer := self.observer) is None or active_observer() is not observer:
            return
        if event == "c_call":
            if (module := subject.__module__) is not None:
                reader = _reader_named(module, subject.__name__)
            elif type(subject.__self__) in _WAKING_TYPES and subject.__name__ != "__exit__":
                reader = _OTHER_THREAD
            else:
                return
        elif event == "call":
            reader = _OTHER_THREAD if frame.f_code is _QUEUE_PUT else extension_in_reach(frame, has_begun=False)
        elif event == "return":
            reader = extension_in_result(subject, frame.f_back)
        else:
            return
        if reader:
            observer.hear_of(reader, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The observer is off its stack while it handles a call, so then this operator is part of one that it saw.
        if (
            (observer := active_observer()) is not None
            and observer is self.observer
            and not getattr(func, "is_view", 0)
        ):
            # A replay needs autograd back, and PyTorch then expects this mode on its stack again.
            steps = [setting(self, "observer", None), (self.away[1], self.away[0])]
            with torch.overrides.enable_reentrant_dispatch():
                native.call_between(
                    steps, observer.hear_of, (f"`{func}`, called from outside Python", (args, kwargs)), {}
                )
        with compat.without_overrides():
            return func(*args, **kwargs or {})
