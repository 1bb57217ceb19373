"""Finds the compiled code that a Python function could call without a profile function being told.

Python reports only its own calls of its own kind of C function. Cython and nanobind have other kinds, which can read a
tensor's memory just as well. So this looks ahead, at all that the names in a function's code lead to. Each search
returns the reader that it has found, or "".
"""

import sys
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple

from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._padding import objects
from imbrex._padding.objects import Namespace
from imbrex._runtime.calls import SEEN_PACKAGES, package_of

READS_MEMORY = "`{}`, which may read their memory"
_UNSEARCHED = "a `{}` in which imbrex cannot rule out an extension"

_PLAIN_PACKAGES = {*SEEN_PACKAGES, "transformers"}  # Their Python hands tensors to compiled code only as operators.
_MOST_VALUES = 2048  # A longer search would slow the model down, so it ends as if it had found something.
_DATA = {int, float, bool, str, bytes, type(None), CodeType, WrapperDescriptorType, Tensor, nn.Parameter}

# Code that uses one of these can fetch an attribute, or else a module, by a name that it has computed.
_LOOKUPS = {"getattr", "vars", "globals", "__dict__", "__getattribute__", "attrgetter", "methodcaller", "getmembers"}
_IMPORTS = {"import_module", "__import__"}


class _Names(NamedTuple):
    of_attributes: frozenset[str] = frozenset()
    of_modules: frozenset[str] = frozenset()
    are_computed: bool = False  # The code can also fetch attributes by names that it does not spell out.


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> _Names:
    names, strings = frozenset(code.co_names), {each for each in code.co_consts if type(each) is str}
    return _Names(
        of_attributes=names.union(*(path.split(".") for path in strings)) if names & _LOOKUPS else names,
        of_modules=names | strings if names & _IMPORTS else names,
        are_computed=bool(names & _LOOKUPS),
    )


def _is_plain(module: Namespace) -> bool:
    return package_of(module.get("__name__")) in _PLAIN_PACKAGES


class _Search:
    """Goes through all that some code can reach from some values.

    If that code can compute a name, each string that it reaches counts as a name too. It may also put a name together,
    so it is taken to reach every compiled function among an object's attributes.
    """

    def __init__(self, names: _Names, values: list[Any]) -> None:
        self._of_code, self._names = names, {*names.of_attributes, "__call__"}
        self._waiting: list[Any] = []
        self._namespaces: list[Namespace] = []
        self._add(values)

    def with_globals(self, module: Namespace) -> "_Search":
        """Adds what the code finds outside its variables, which includes any method that was given to all tensors."""
        self._add([sys.modules[name] for name in self._of_code.of_modules if name in sys.modules])
        self._add_namespaces([module], takes_any_name="globals" in self._names)
        self._add_namespaces([vars(Tensor)], takes_any_name=False)
        return self

    def _add(self, values: list[Any]) -> None:
        self._waiting += [value for value in values if type(value) not in _DATA]
        paths = [value for value in values if type(value) is str] if self._of_code.are_computed else ()
        if names := {name for path in paths for name in path.split(".")} - self._names:
            self._names |= names
            self._look_up(names, self._namespaces)

    def _add_namespaces(self, namespaces: list[Namespace], takes_any_name: bool) -> None:
        namespaces = [*filter(None, namespaces)]
        self._namespaces += namespaces
        self._look_up(self._names, namespaces)
        for namespace in namespaces if takes_any_name else ():
            self._waiting += objects.compiled_functions_in(namespace)

    def _look_up(self, names: set[str], namespaces: list[Namespace]) -> None:
        if values := [namespace[name] for namespace in namespaces for name in namespace.keys() & names]:
            self._add(values)

    def find(self, follows_functions: bool = False) -> str:
        seen: dict[int, Any] = {}
        while self._waiting:
            if id(value := self._waiting.pop()) in seen:
                continue
            seen[id(value)] = value
            try:
                if found := self._look_into(value, room=_MOST_VALUES - len(seen), follows_functions=follows_functions):
                    return found
            except Exception:  # What cannot be looked into may be anything.
                return _UNSEARCHED.format(type(value).__name__)
        return ""

    def _look_into(self, value: Any, room: int, follows_functions: bool) -> str:
        kind = type(value)
        if objects.is_extension(value):
            return READS_MEMORY.format(value.__name__)
        if (kind in (list, dict) and len(value) > room) or len(items := objects.items_of(value)) > room:
            return _UNSEARCHED.format(kind.__name__)
        self._add(items)
        is_plain = issubclass(kind, ModuleType) and _is_plain(vars(value))
        self._add_namespaces(objects.namespaces_of(value), takes_any_name=self._of_code.are_computed and not is_plain)
        if not follows_functions or kind is not FunctionType or _is_plain(value.__globals__):
            return ""
        # The function may have returned a module, from which its caller takes an attribute.
        own = _names_in(value.__code__)
        names = own._replace(of_attributes=own.of_attributes | self._of_code.of_attributes)
        return _Search(names, [value, value.__defaults__, value.__kwdefaults__]).with_globals(value.__globals__).find()


def _in_module_call(module: nn.Module) -> str:
    """Searches a module's `forward` and hooks, which PyTorch calls itself."""
    forwards = [each["forward"] for each in objects.namespaces_of(module) if "forward" in each]
    return _Search(_Names(), [*forwards, *filter(None, compat.hooks_of(module))]).find()


def extension_in_reach(frame: FrameType, has_begun: bool) -> str:
    """Searches a running function.

    If it `has_begun` unwatched, the functions that it names are searched too, since one may have returned such code.
    """
    if frame.f_code is compat.MODULE_CALL_CODE:
        return _in_module_call(frame.f_locals["self"])
    if _is_plain(frame.f_globals):
        return ""
    if not {"locals", "vars"}.isdisjoint(frame.f_code.co_names):  # To read its variables may change its dict of them.
        return _UNSEARCHED.format("locals()")
    search = _Search(_names_in(frame.f_code), [*frame.f_locals.values()])
    return search.with_globals(frame.f_globals).find(follows_functions=has_begun)


def extension_in_result(result: Any, caller: FrameType | None) -> str:
    """Searches what a helper, a property or a registry gives to a function, by the names of that function."""
    if type(result) in _DATA or caller is None or _is_plain(caller.f_globals):
        return ""
    return _Search(_names_in(caller.f_code), [result]).find()
