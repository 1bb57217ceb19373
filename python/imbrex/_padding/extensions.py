"""Finds the compiled code that a Python function could call without a profile function being told.

Python reports only its own calls of its own kind of C function. Cython and nanobind have other kinds, which can read a
tensor's memory just as well. So this looks ahead, at all that the names in a function's code lead to.
"""

import gc
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache, partial
from itertools import compress
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._runtime.calls import SEEN_PACKAGES, may_read_memory

_PLAIN_PACKAGES = {*SEEN_PACKAGES, "transformers"}  # Their Python hands tensors to compiled code only as operators.
_MOST_VALUES = 10_000  # A longer search would slow the model down, so it ends as if it had found something.
_DATA = {int, float, bool, str, bytes, type(None), CodeType, Tensor, nn.Parameter}
_CONTAINERS = dict, list, tuple, set, partial, staticmethod, type(cache(id))

# Code that uses one of these can fetch an attribute by a name that it has computed.
_LOOKUPS = {"getattr", "vars", "globals", "__dict__", "__getattribute__", "attrgetter", "methodcaller", "getmembers"}
_IMPORTS = {"import_module", "__import__", "modules"}

Namespace = Mapping[str, Any]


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


def _is_extension(value: Any) -> bool:
    if type(value) is BuiltinFunctionType:  # Its call is not reported if `partial` or `map` makes it.
        return may_read_memory(value.__module__ or "builtins", value.__name__)
    return callable(value) and _is_compiled(_class_of(value)) and _package_of(value.__module__) not in SEEN_PACKAGES


def _namespaces_of(value: Any) -> list[Namespace]:
    """Returns the dicts that hold a value's attributes. It runs no property."""
    kind = type(value)
    if issubclass(kind, Tensor) or (kind is ModuleType and _package_of(value.__name__) in SEEN_PACKAGES):
        return []
    namespaces: list[Namespace] = [*map(vars, _own_classes(_class_of(value)))]
    if kind.__dictoffset__ and not issubclass(kind, type):
        namespaces.append(object.__getattribute__(value, "__dict__"))
    if issubclass(kind, nn.Module):
        namespaces.append(namespaces[-1].get(compat.CHILDREN, {}))
    return namespaces


def _items_of(value: Any) -> list[Any]:
    """Returns what a container holds, or what an object has in its slots."""
    has_items = issubclass(type(value), _CONTAINERS) or not type(value).__dictoffset__
    return [item for item in gc.get_referents(value) if item is not type(value)] if has_items else []


def _of_kinds(values: list[Any], is_wanted: Callable[[type], bool]) -> Iterable[Any]:
    """Picks values by their types. Each type is asked about once, since a vocabulary has many items."""
    wanted = {*filter(is_wanted, {*map(type, values)})}
    return compress(values, map(wanted.__contains__, map(type, values)))


def _may_be_compiled_function(kind: type) -> bool:
    return kind in (BuiltinFunctionType, partial, staticmethod) or (not issubclass(kind, type) and _is_compiled(kind))


def _is_plain(module: Namespace) -> bool:
    return _package_of(module.get("__name__")) in _PLAIN_PACKAGES


class _Search:
    """Goes through all that some code can reach.

    If that code can compute a name, each string that it reaches counts as a name too. It may also put a name together,
    so it is taken to reach every compiled function among an object's attributes.
    """

    def __init__(self, code: CodeType, variables: list[Any], module: Namespace) -> None:
        self._names, self._computes_names = {*code.co_names}, not _LOOKUPS.isdisjoint(code.co_names)
        self._waiting: list[Any] = []
        self._namespaces: list[Namespace] = []
        imported = [each for each in code.co_consts if type(each) is str and not _IMPORTS.isdisjoint(code.co_names)]
        modules = [sys.modules[name] for name in (*code.co_names, *imported) if name in sys.modules]
        self._add([*code.co_consts, *variables, *modules])
        self._add_namespaces([module], takes_any_name="globals" in code.co_names)

    def _add(self, values: list[Any]) -> None:
        self._waiting += _of_kinds(values, lambda kind: kind not in _DATA)
        if self._computes_names and len(values) <= _MOST_VALUES:
            paths = [value for value in values if type(value) is str]
            if names := {name for path in paths for name in path.split(".")} - self._names:
                self._names |= names
                self._look_up(names, self._namespaces)

    def _add_namespaces(self, namespaces: list[Namespace], takes_any_name: bool) -> None:
        self._namespaces += namespaces
        self._look_up(self._names, namespaces)
        for namespace in namespaces if takes_any_name else ():
            self._waiting += _of_kinds([*namespace.values()], _may_be_compiled_function)

    def _look_up(self, names: set[str], namespaces: list[Namespace]) -> None:
        if values := [namespace[name] for namespace in namespaces for name in namespace.keys() & names]:
            self._add(values)

    def find(self, follows_functions: bool) -> str:
        seen: dict[int, Any] = {}
        while self._waiting:
            if id(value := self._waiting.pop()) in seen:
                continue
            seen[id(value)] = value
            try:
                if _is_extension(value):
                    return str(value.__name__)
                if len(seen) + len(self._waiting) > _MOST_VALUES:
                    return type(value).__name__
                if follows_functions and type(value) is FunctionType and (found := _in_function(value)):
                    return found
                self._add(_items_of(value))
                self._add_namespaces(_namespaces_of(value), takes_any_name=self._computes_names)
            except (AttributeError, TypeError):  # What cannot be looked into may be anything.
                return type(value).__name__
        return ""


def _in_function(function: FunctionType) -> str:
    if _is_plain(function.__globals__):
        return ""
    variables = [function.__closure__, function.__defaults__, function.__kwdefaults__]
    return _Search(function.__code__, variables, function.__globals__).find(follows_functions=False)


def extension_in_reach(frame: FrameType, has_begun: bool) -> str:
    """Returns the name of such compiled code that a running function may call, or "".

    If it `has_begun` unwatched, the functions that it names are searched too, since one may have returned such code.
    """
    if _is_plain(frame.f_globals):
        return ""
    return _Search(frame.f_code, [*frame.f_locals.values()], frame.f_globals).find(follows_functions=has_begun)
