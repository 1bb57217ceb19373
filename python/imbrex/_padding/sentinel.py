"""Notices the operators that are called from outside Python, which a `TorchFunctionMode` is not shown.

TorchScript and C++ extensions call those. A dispatch mode sees them all, but makes each one slower. So this one is
switched on only once rows are marked, and steps aside for every call that the observer has seen.
"""

from functools import partial
from typing import Any

import torch

from imbrex import _torch_compat as compat
from imbrex._runtime.modes import Observer, OwnDispatchMode, active_observer
from imbrex._runtime.native import native
from imbrex._runtime.steps import Step, setting


class Sentinel(OwnDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.observer: Observer | None = observer
        self.away: Step = partial(compat.pop_dispatch_mode, None), partial(compat.push_dispatch_mode, self)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def is_on_top(self) -> bool:
        return bool(count := compat.dispatch_mode_count()) and compat.dispatch_mode_at(count - 1) is self

    def begin(self) -> None:
        compat.push_dispatch_mode(self)

    def end(self) -> None:
        if self.is_on_top():
            compat.pop_dispatch_mode(None)
        self.observer = None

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
