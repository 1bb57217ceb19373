"""Says what a call that reaches `__torch_function__` does with its tensors: only describes them, or writes to them."""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from imbrex import _torch_compat as compat

_PROPERTIES = "shape ndim dtype device layout requires_grad grad_fn is_cpu is_cuda is_meta is_sparse is_nested is_leaf"

# These calls ask for a tensor's shape, type or history, and never for its values or its memory.
DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, torch.is_floating_point),
    compat.BASE_GETTER,
}

_UPDATES = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift"
IN_PLACE_OPERATORS = {"setitem", "delitem", *(f"i{name}" for name in _UPDATES)}

# These functions take `inplace` as their last argument. The number says how many arguments they have.
_FLAGGED = dict.fromkeys(("relu", "relu6", "selu", "silu", "mish", "hardswish", "hardsigmoid"), 2)
_FLAGGED |= dict.fromkeys(("leaky_relu", "elu", "celu"), 3)
_FLAGGED |= dict.fromkeys(
    ("threshold", "hardtanh", "dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"), 4
)
_FLAGGED["rrelu"] = 5


SEEN_PACKAGES = {*sys.stdlib_module_names, "torch", "numpy", "optree", "imbrex"}  # They go through the modes.


def package_of(module: object) -> str:
    """Returns the first part of a module's name. A `__name__` or `__module__` can be any object, or missing."""
    return str(module).partition(".")[0]


@cache
def may_read_memory(module: str, name: str) -> bool:
    """Says whether a function that is written in C may use a tensor without any mode or subclass being told."""
    package = package_of(module)
    return package not in SEEN_PACKAGES or (package == "torch" and "to_dlpack" in name)


def is_flagged_in_place(name: str, args: Any, kwargs: Mapping[str, Any]) -> bool:
    return bool(kwargs.get("inplace")) or (len(args) == _FLAGGED.get(name) and args[-1] is True)


def only_waits(func: Any, args: Any) -> bool:
    """Says whether a call is FSDP hooking a module's output, which it does only to learn when backward begins."""
    return func is Tensor.register_hook and getattr(args[-1], "__module__", "").startswith("torch.distributed.fsdp")


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    return value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()


def tensors_in(value: Any) -> list[Tensor]:
    """Returns the tensors among a call's arguments or results, however they are nested."""
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    for part in _parts(value):
        found += [part] if isinstance(part, Tensor) else tensors_in(part)
    return found


def map_tensors(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """Returns nested arguments with each tensor, or each value of another `kind`, passed through `function`."""
    if isinstance(value, kind):
        return function(value)
    if not (parts := [map_tensors(function, part, kind) for part in _parts(value)]) or isinstance(value, torch.Size):
        return value
    if isinstance(value, dict):
        return dict(zip(value, parts, strict=True))
    return slice(*parts) if isinstance(value, slice) else parts if isinstance(value, list) else tuple(parts)


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns the tensors that a call changes in place."""
    name = getattr(func, "__name__", "").partition(".")[0]
    is_operator = name.endswith("__") or getattr(func, "__module__", "") == "_operator"
    is_in_place = name.strip("_") in (*IN_PLACE_OPERATORS, "set") if is_operator else name.endswith("_")
    first = (args or list(kwargs.values()))[:1] if is_in_place or is_flagged_in_place(name, args, kwargs) else None
    return tensors_in([first, kwargs.get("out")]) if first or "out" in kwargs else []
