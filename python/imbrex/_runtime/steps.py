"""Describes what goes round a call, in the form that `native.call_between` takes.

That function runs each step's first half, then the call, then the second halves in reverse. If the halves are not
written in Python, Ctrl-C cannot fall between them, so nothing is ever left switched on.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from imbrex import _torch_compat as compat

Step = tuple[Callable[[], Any], Callable[[], Any]]


def setting(holder: Any, name: str, value: Any) -> Step:
    """Sets an attribute for the length of the call."""
    return partial(setattr, holder, name, value), partial(setattr, holder, name, getattr(holder, name))


def pushing(mode: Any) -> Step:
    """Puts a `TorchFunctionMode` on top of the others for the length of the call."""
    return partial(compat.push_mode, mode), compat.pop_mode


def popping(mode: Any) -> Step:
    """Takes the top mode away for the length of the call."""
    return compat.pop_mode, partial(compat.push_mode, mode)
