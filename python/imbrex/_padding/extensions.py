"""Finds the compiled code that a Python function could call without a profile function being told.

Python reports only the calls of its own kind of C function. Cython and nanobind have other kinds, which can read a
tensor's memory just as well. So this looks ahead, at all that the names in a function's code lead to.
"""

import sys
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import islice
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._runtime.calls import SEEN_PACKAGES

_PLAIN_PACKAGES = {*SEEN_PACKAGES, "transformers"}  # Their Python hands tensors to compiled code only as operators.
_MOST_ITEMS = 64  # A longer container holds data, and would take long to search.


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]


def _class_of(value: Any) -> Any:
    return value if issubclass(type(value), type) else type(value)


@lru_cache(maxsize=1024)
def _own_classes(kind: type) -> tuple[type, ...]:
    """Returns the class and its bases, but for those of the packages that go through the modes."""
    return tuple(each for each in kind.__mro__ if _package_of(each.__module__) not in SEEN_PACKAGES)


@lru_cache(maxsize=1024)
def _is_compiled(kind: type) -> bool:
    methods = [vars(each).get(name) for each in _own_classes(kind) for name in ("__call__", "__new__", "__init__")]
    return any(method is not None and type(method) not in (FunctionType, staticmethod) for method in methods)


def _parts(value: Any, names: frozenset[str]) -> Iterable[Any]:
    """Returns the items of a container, or the attributes that have these names. It runs no property."""
    kind = type(value)
    if kind in (list, tuple, dict):
        return islice(value.values() if kind is dict else value, _MOST_ITEMS)
    if kind in (partial, MethodType, staticmethod):
        return [value.func if kind is partial else value.__func__]
    if issubclass(kind, Tensor) or (kind is ModuleType and _package_of(value.__name__) in SEEN_PACKAGES):
        return ()
    namespaces: list[Any] = [*map(vars, _own_classes(_class_of(value)))]
    if kind.__dictoffset__ and not issubclass(kind, type):
        namespaces.append(object.__getattribute__(value, "__dict__"))
    if issubclass(kind, nn.Module):
        namespaces.append(namespaces[-1].get(compat.CHILDREN, {}))
    return [namespace[name] for namespace in namespaces for name in names if name in namespace]


def extension_in_reach(frame: FrameType) -> str:
    """Returns the name of such compiled code that a running function may call, or ""."""
    if _package_of(frame.f_globals.get("__name__")) in _PLAIN_PACKAGES:
        return ""
    names, seen = frozenset(frame.f_code.co_names), set[int]()
    waiting = [*frame.f_locals.values()]
    waiting += [namespace[name] for namespace in (frame.f_globals, sys.modules) for name in names if name in namespace]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        try:
            is_compiled = callable(value) and _is_compiled(_class_of(value))
            if is_compiled and _package_of(value.__module__) not in SEEN_PACKAGES:
                return str(value.__name__)
            waiting += _parts(value, names)
        except (AttributeError, TypeError):  # What cannot be looked into may be anything.
            return type(value).__name__
    return ""
