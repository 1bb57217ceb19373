"""Says what a call that reaches `__torch_function__` does with its tensors: only describes them, or writes to them."""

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


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(values) if isinstance(leaf, Tensor)]


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns the tensors that a call changes in place."""
    name = getattr(func, "__name__", "").partition(".")[0]
    is_in_place = name.strip("_") in (*IN_PLACE_OPERATORS, "set") if name.endswith("__") else name.endswith("_")
    first = (args or list(kwargs.values()))[:1] if is_in_place or kwargs.get("inplace") else None
    return tensors_in([first, kwargs.get("out")]) if first or "out" in kwargs else []
