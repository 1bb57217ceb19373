"""Finds the compiled code that a Python function could call without a profile function being told.

Python reports only its own calls of its own kind of C function. Cython and nanobind have other kinds, which can read a
tensor's memory just as well. So this looks ahead, at all that the names in a function's code lead to.
"""

import gc
import sys
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache, partial
from itertools import compress
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._runtime.calls import SEEN_PACKAGES, may_read_memory

_PLAIN_PACKAGES = {*SEEN_PACKAGES, "transformers"}  # Their Python hands tensors to compiled code only as operators.
_MOST_VALUES = 10_000  # A longer search would slow the model down, so it ends as if it had found something.
_DATA = {int, float, bool, str, bytes, type(None), Tensor, nn.Parameter}
_CONTAINERS = dict, list, tuple, set, partial, staticmethod, type(cache(id))

# Code that uses one of these can fetch an attribute by a name that it has computed.
_LOOKUPS = {"getattr", "vars", "globals", "__dict__", "__getattribute__", "attrgetter", "methodcaller", "getmembers"}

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
    return gc.get_referents(value) if has_items else []


def _without_data(values: list[Any]) -> Iterable[Any]:
    return compress(values, map({*map(type, values)}.difference(_DATA).__contains__, map(type, values)))


class _Search:
    """Goes through all that some code can reach.

    If that code can compute a name, each string that it reaches counts as a name too. So does every attribute of the
    objects that those names lead to.
    """

    def __init__(self, code: CodeType, follows_functions: bool) -> None:
        self._names, self._follows_functions = {*code.co_names}, follows_functions
        self._computes_names = not _LOOKUPS.isdisjoint(code.co_names)
        self._waiting: list[tuple[Any, bool]] = []  # Each value says whether a name has led to it.
        self._seen: set[tuple[int, bool]] = set()
        self._namespaces: list[Namespace] = []
        self.add([*code.co_consts] * self._computes_names, is_named=True)

    def add(self, values: list[Any], is_named: bool) -> None:
        self._waiting += [(value, is_named) for value in _without_data(values)]
        if self._computes_names and is_named and len(values) <= _MOST_VALUES:
            paths = [value for value in values if type(value) is str]
            if names := {name for path in paths for name in path.split(".")} - self._names:
                self._names |= names
                self._look_up(names, self._namespaces)

    def add_namespaces(self, namespaces: list[Namespace], takes_all: bool = False) -> None:
        self._namespaces += namespaces
        self._look_up(self._names, namespaces)
        if takes_all:
            self.add([value for namespace in namespaces for value in [*namespace.values()]], is_named=False)

    def _look_up(self, names: set[str], namespaces: list[Namespace]) -> None:
        self.add([each[name] for each in namespaces for name in names if name in each], is_named=True)

    def find(self) -> str:
        while self._waiting:
            value, is_named = self._waiting.pop()
            if (id(value), is_named) in self._seen:
                continue
            self._seen.add((id(value), is_named))
            try:
                if _is_extension(value):
                    return str(value.__name__)
                if len(self._seen) + len(self._waiting) > _MOST_VALUES:
                    return type(value).__name__
                if self._follows_functions and type(value) is FunctionType and (found := _in_function(value)):
                    return found
                self.add(_items_of(value), is_named)
                self.add_namespaces(_namespaces_of(value), takes_all=self._computes_names and is_named)
            except (AttributeError, TypeError):  # What cannot be looked into may be anything.
                return type(value).__name__
        return ""


def _is_plain(module: Namespace) -> bool:
    return _package_of(module.get("__name__")) in _PLAIN_PACKAGES


def _in_code(code: CodeType, variables: list[Any], module: Namespace, follows_functions: bool) -> str:
    search = _Search(code, follows_functions)
    search.add(variables, is_named=True)
    search.add_namespaces([sys.modules])
    search.add_namespaces([module], takes_all="globals" in code.co_names)
    return search.find()


def _in_function(function: FunctionType) -> str:
    if _is_plain(function.__globals__):
        return ""
    variables = [function.__closure__, function.__defaults__, function.__kwdefaults__]
    return _in_code(function.__code__, variables, function.__globals__, follows_functions=False)


def extension_in_reach(frame: FrameType, has_begun: bool) -> str:
    """Returns the name of such compiled code that a running function may call, or "".

    If it `has_begun` unwatched, the functions that it names are searched too, since one may have returned such code.
    """
    if _is_plain(frame.f_globals):
        return ""
    return _in_code(frame.f_code, [*frame.f_locals.values()], frame.f_globals, follows_functions=has_begun)
