"""Notes the state of the objects that Dynamo's guards read, in a form that takes a few microseconds to compare."""

import gc
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._eager.options import Options
from imbrex._graph.dynamo import Trace
from imbrex._runtime.native import native

_SETTLED_PACKAGES = {*sys.stdlib_module_names, "torch", "imbrex"}  # No model replaces their names between its layers.


def snapshot_of_block(
    block: nn.Module, weights: tuple[Tensor, ...]
) -> Callable[[nn.Module], tuple[Tensor, ...] | None]:
    """Returns a function that is given the block again. It returns the weights, unless anything inside has changed.

    It keeps neither alive, and returns None at once if a weight is not inside the block.
    """
    opaque = ModuleType, Options
    return native.Snapshot(block, weights, opaque, compat.UNREAD_IN_INFERENCE, is_shallow=False).take  # type: ignore[no-any-return]


def _holders_of_state(value: Any, is_given: bool) -> Iterator[Any]:
    """Gives the objects whose referents are a value's state, unless a block's snapshot or a signature covers it."""
    if isinstance(value, ModuleType | type):
        home = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
        if home.partition(".")[0] not in _SETTLED_PACKAGES:
            yield from [vars(value)] if isinstance(value, ModuleType) else gc.get_referents(vars(value))
    elif not (is_given or isinstance(value, Tensor | tuple | FunctionType)):
        attributes = getattr(value, "__dict__", None)
        yield from (value, attributes) if type(attributes) is dict else [value]


def snapshot_of_globals(trace: Trace, arguments: dict[str, Any]) -> Callable[[], object]:
    """Returns a function that gives None once a global or a class has changed that the trace's guards read."""
    try:
        guarded = list(trace.guarded_values(arguments))
    except (AttributeError, LookupError, NameError, SyntaxError, TypeError):  # This Dynamo words its guards otherwise.
        return lambda: None
    holders = {id(each): each for is_given, value in guarded for each in _holders_of_state(value, is_given)}
    root = (*holders.values(),)
    return partial(native.Snapshot(root, (), (), (), is_shallow=True).take, root)
