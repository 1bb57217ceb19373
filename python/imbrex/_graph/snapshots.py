"""Notes the state of the objects that Dynamo's guards read, in a form that takes a few microseconds to compare."""

import builtins
import gc
import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._graph.dynamo import Guarded
from imbrex._runtime.calls import package_of
from imbrex._runtime.native import native

_SETTLED_PACKAGES = {*sys.stdlib_module_names, "torch", "imbrex"}  # No model replaces their names between its layers.


def _with_attributes(value: Any) -> list[Any]:
    attributes = getattr(value, "__dict__", None)
    return [value, attributes] if type(attributes) is dict else [value]


def _namespaces_of(value: ModuleType | type) -> list[dict[str, Any]]:
    def is_settled(home: str) -> bool:
        return package_of(home) in _SETTLED_PACKAGES

    if isinstance(value, ModuleType):
        return [] if is_settled(value.__name__) else [vars(value)]
    return [gc.get_referents(vars(each))[0] for each in value.__mro__ if not is_settled(str(each.__module__))]


def snapshot_of_block(
    block: nn.Module, guarded: Guarded, weights: tuple[Tensor, ...]
) -> Callable[[nn.Module], tuple[Tensor, ...] | None]:
    """Returns a function that is given the block again. It returns the weights, unless anything inside has changed.

    It keeps neither alive, and returns None from the start if a weight is not inside the block.
    """
    given = [value for is_given, value in guarded if is_given and not isinstance(value, ModuleType | type)]
    watched = [each for value in (block, *given, *compat.hooks_of(block)) for each in _with_attributes(value)]
    return native.Snapshot(block, (*watched,), weights).take  # type: ignore[no-any-return]


def snapshot_of_globals(guarded: Guarded) -> Callable[[], object]:
    """Returns a function that gives None once a global or a class has changed."""
    watched = []
    for is_given, value in guarded:
        if isinstance(value, ModuleType | type):
            watched += _namespaces_of(value)
        elif not (is_given or isinstance(value, Tensor | tuple) or value is vars(builtins)):
            watched += [vars(value)] if isinstance(value, FunctionType) else _with_attributes(value)
    root = (*{id(each): each for each in watched}.values(),)
    return partial(native.Snapshot(root, root, ()).take, root)
