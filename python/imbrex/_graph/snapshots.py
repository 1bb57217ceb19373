"""Notes the state of the objects that Dynamo's guards read, in a form that takes a few microseconds to compare."""

import gc
import sys
from collections.abc import Callable
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._graph.dynamo import Guarded
from imbrex._runtime.native import native

_SETTLED_PACKAGES = {*sys.stdlib_module_names, "torch", "imbrex"}  # No model replaces their names between its layers.


def _with_attributes(value: Any) -> list[Any]:
    attributes = getattr(value, "__dict__", None)
    return [value, attributes] if type(attributes) is dict else [value]


def _namespaces_of(value: ModuleType | type) -> list[dict[str, Any]]:
    def is_settled(home: str) -> bool:
        return home.partition(".")[0] in _SETTLED_PACKAGES

    if isinstance(value, ModuleType):
        return [] if is_settled(value.__name__) else [vars(value)]
    return [gc.get_referents(vars(each))[0] for each in value.__mro__ if not is_settled(str(each.__module__))]


def snapshot_of_block(
    block: nn.Module, guarded: Guarded, weights: tuple[Tensor, ...]
) -> Callable[[nn.Module], tuple[Tensor, ...] | None]:
    """Returns a function that is given the block again. It returns the weights, unless anything inside has changed.

    It keeps neither alive, and returns None from the start if a weight is not inside the block.
    """
    given = [value for is_given, value in guarded.values if is_given and not isinstance(value, ModuleType | type)]
    watched = [each for value in (block, *given, *compat.hooks_of(block)) for each in _with_attributes(value)]
    return native.Snapshot(block, (*watched,), weights).take  # type: ignore[no-any-return]


def snapshot_of_globals(guarded: Guarded) -> Callable[[], bool]:
    """Returns a function that says whether the globals and classes are still as they are now.

    A module or a class has many names, so only those that the guards use are looked up. A new one shows in the count.
    """
    namespaces: dict[int, dict[str, Any]] = {}
    watched: dict[int, Any] = {}
    for is_given, value in guarded.values:
        if isinstance(value, ModuleType | type):
            namespaces |= {id(each): each for each in _namespaces_of(value)}
        elif isinstance(value, FunctionType) and not is_given:
            watched |= {id(vars(value)): vars(value)}
        elif not (is_given or isinstance(value, Tensor | tuple)):
            watched |= {id(each): each for each in _with_attributes(value)}
    root = (*(each for key, each in watched.items() if key not in namespaces),)
    take, dicts = native.Snapshot(root, root, ()).take, [*namespaces.values()]
    entries = [(each, name) for each in dicts for name in each if name in guarded.names]
    owners, names = [owner for owner, _ in entries], [name for _, name in entries]
    values, sizes = [*map(dict.get, owners, names)], [*map(len, dicts)]

    def are_unchanged() -> bool:
        has_same_names = [*map(len, dicts)] == sizes and all(map(is_, map(dict.get, owners, names), values))
        return has_same_names and take(root) is not None

    return are_unchanged
