"""Reads Dynamo's nodes, however the model spelled a call."""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import FLOATS
from imbrex._ops.quantized import dequantize, nested_scales
from imbrex._runtime.calls import IN_PLACE_OPERATORS, is_flagged_in_place, written_by

_SYNONYMS = {"truediv": "div", "true_divide": "div", "multiply": "mul", "concat": "cat", "bmm": "matmul"}
_HOMES = operator, torch, F, compat.stock_functions


def name_of(node: Any) -> str:
    """`a * b`, `a.mul(b)` and `torch.mul(a, b)` are all "mul". Anything but a stock call is ""."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if node.op == "call_function" and not any(vars(home).get(name) is node.target for home in _HOMES):
        return ""
    return _SYNONYMS.get(name, name)


def match(node: Any, name: str, required: str = "input", **optional: Any) -> list[Any] | None:
    """Returns the arguments of `node` in order, if it is a call of `name` that passes none but these."""
    if name_of(node) != name:
        return None
    parameters = [*required.split(), *optional]
    given = dict(zip(parameters, node.args, strict=False))
    values = optional | given | dict(node.kwargs)
    if len(node.args) > len(parameters) or set(values) != set(parameters):
        return None
    return [values[parameter] for parameter in parameters]


def either_order(node: Any, name: str) -> list[tuple[Any, Any]]:
    """Returns the operands of a commutative call, both ways round, or nothing if `node` is something else."""
    operands = match(node, name, "input other")
    return [] if operands is None else [(operands[0], operands[1]), (operands[1], operands[0])]


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(example(node), Tensor)


def is_tuple(node: Any) -> bool:
    return isinstance(example(node), tuple | list) and not isinstance(example(node), torch.Size)


def is_row_major(value: Tensor) -> bool:
    """Says whether it is contiguous for every length that this graph serves."""
    stride = 1
    for size, step in zip(reversed(value.shape), reversed(value.stride()), strict=True):
        if not (statically_known_true(size == 1) or statically_known_true(step == stride)):
            return False
        stride = stride * size
    return True


def is_number(node: Any) -> bool:
    return isinstance(example(node), int | float | torch.SymInt | torch.SymFloat)


def has_kernels(value: Tensor) -> bool:
    plain = type(value) is compat.FakeTensor and not compat.is_functorch_wrapped(value)
    return (
        plain
        and (value.is_cpu or value.is_cuda)
        and value.layout == torch.strided
        and value.dtype in (*FLOATS, torch.bool)
    )


def is_barrier(node: Node) -> bool:
    """Says whether it might change a tensor or a global mode, so that nothing may move across it."""
    if isinstance(example(node), int | float | torch.SymInt | torch.SymFloat | torch.Size):
        return False
    if node.op == "call_module":
        return True
    if (
        node.op not in ("call_function", "call_method")
        or getattr(node.target, "__module__", "") == "imbrex._graph.rules.replacements"
        or node.target in (dequantize.op, nested_scales.op)
    ):
        return False
    name = name_of(node)
    writes = name in IN_PLACE_OPERATORS or (name.endswith("_") and name not in ("and_", "or_", "not_"))
    writes = writes or "out" in node.kwargs or is_flagged_in_place(name, node.args, node.kwargs)
    return not name or name.startswith("_") or writes


def function_of(node: Node) -> Any:
    """Returns the function that a node calls, as `__torch_function__` would be given it."""
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    if node.target is getattr:
        return getattr(getattr(Tensor, str(node.args[1]), None), "__get__", None)
    return node.target


def storage_key(value: Tensor) -> StorageWeakRef:
    return StorageWeakRef(value.untyped_storage())


def written_storages(node: Node) -> list[StorageWeakRef]:
    """Returns the storages that a node writes to. A write through `.data` shows here, and in no version."""
    return list(map(storage_key, written_by(function_of(node), *map_arg((node.args, dict(node.kwargs)), example))))


def shape(node: Any) -> tuple[Any, ...]:
    return tuple(example(node).shape) if is_tensor(node) else ()


def equal(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    """Compares sizes for every length that this graph serves. With ==, the graph would be tied to one of them."""
    return len(a) == len(b) and all(statically_known_true(x == y) for x, y in zip(a, b, strict=True))


def is_last_axis(dim: Any, node: Node) -> bool:
    return any(dim in (axis, (axis,), [axis]) for axis in (-1, len(shape(node)) - 1))


class Linear(NamedTuple):
    input: Node
    weight: Node
    bias: Node | None


def linear_arguments(node: Any) -> Linear | None:
    """Returns the arguments of a linear layer whose weight is a matrix, and whose bias does not broadcast."""
    if (arguments := match(node, "linear", "input weight", bias=None)) is None:
        return None
    layer = Linear(*arguments)
    fits = len(shape(layer.weight)) == 2 and (layer.bias is None or equal(shape(layer.bias), shape(layer.weight)[:1]))
    return layer if fits else None


def dropout_arguments(node: Any) -> tuple[Node, Any] | None:
    """Returns the input and the probability in effect. Only this spelling has our masks in eager mode too."""
    arguments = match(node, "dropout", p=0.5, training=True, inplace=False)
    if arguments is None or node.target is not F.dropout or arguments[3] or not isinstance(arguments[2], bool):
        return None
    return arguments[0], arguments[1] if arguments[2] else 0.0
