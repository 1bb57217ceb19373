"""Looks into Python's objects without running any of their code, and says which of them are compiled extensions."""

import gc
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from itertools import compress
from types import BuiltinFunctionType, FunctionType, GetSetDescriptorType, MemberDescriptorType, WrapperDescriptorType
from typing import Any, TypeVar

from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._runtime.calls import SEEN_PACKAGES, may_read_memory, package_of

Namespace = Mapping[str, Any]

_CONTAINERS = dict, list, tuple, set, partial, staticmethod, type(cache(id))
_Result = TypeVar("_Result")


def _per_class(function: Callable[[type], _Result]) -> Callable[[type], _Result]:
    return lru_cache(maxsize=1024)(function)


def _class_of(value: Any) -> Any:
    return value if issubclass(type(value), type) else type(value)


@_per_class
def _own_classes(kind: type) -> tuple[type, ...]:
    """Returns the class and its bases, but for those of the packages that go through the modes."""
    return tuple(each for each in kind.__mro__ if package_of(each.__module__) not in SEEN_PACKAGES)


@_per_class
def _is_compiled(kind: type) -> bool:
    """Says whether C code of one of its own classes makes or calls an instance."""

    def owner_of(method: Any) -> Any:
        if type(method) is WrapperDescriptorType:
            return method.__objclass__
        return method.__self__ if type(method) is BuiltinFunctionType else None

    names = "__call__", "__new__", "__init__"
    return any(owner_of(vars(each).get(name)) is each for each in _own_classes(kind) for name in names)


@_per_class
def _has_plain_dict(kind: type) -> bool:
    """Says whether an instance has a `__dict__` that can be read without running code, as a proxy's cannot."""
    descriptors = {type(vars(each)["__dict__"]) for each in kind.__mro__ if "__dict__" in vars(each)}
    return bool(descriptors) and descriptors <= {GetSetDescriptorType, MemberDescriptorType}


@_per_class
def _may_be_compiled_function(kind: type) -> bool:
    return kind in (BuiltinFunctionType, partial, staticmethod) or (not issubclass(kind, type) and _is_compiled(kind))


def compiled_functions_in(namespace: Namespace) -> list[Any]:
    """Returns the values that are functions in C, or may wrap one."""
    values = [*namespace.values()]
    return [*compress(values, map(_may_be_compiled_function, map(type, values)))]


def is_extension(value: Any) -> bool:
    if type(value) is BuiltinFunctionType:  # Its call is not reported if `partial` or `map` makes it.
        return may_read_memory(value.__module__ or "builtins", value.__name__)
    return callable(value) and _is_compiled(_class_of(value)) and package_of(value.__module__) not in SEEN_PACKAGES


def namespaces_of(value: Any) -> list[Namespace]:
    """Returns the dicts that hold a value's attributes."""
    if issubclass(kind := type(value), Tensor):
        return []
    namespaces: list[Namespace] = [*map(vars, _own_classes(_class_of(value)))]
    if not issubclass(kind, type) and _has_plain_dict(kind):
        namespaces.append(object.__getattribute__(value, "__dict__"))
        if issubclass(kind, nn.Module):
            namespaces.append(namespaces[-1].get(compat.CHILDREN, {}))
    return namespaces


def items_of(value: Any) -> list[Any]:
    """Returns what a container holds, a function has in its closure, or an object has in its slots."""
    if (kind := type(value)) is FunctionType:
        return gc.get_referents(*value.__closure__ or ())
    if kind is BuiltinFunctionType:  # It is a method, such as a registry's `get`, if it belongs to no module.
        return [value.__self__] if value.__module__ is None else []
    if kind is ContextVar:
        return [value.get(None), *gc.get_referents(value)]  # The latter have its default.
    has_items = issubclass(kind, _CONTAINERS) or not (issubclass(kind, type) or _has_plain_dict(kind))
    return [item for item in gc.get_referents(value) if item is not kind] if has_items else []
