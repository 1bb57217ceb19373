"""Finds the calls of a graph that compute each row of their result from that row of their operands."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import FLOATS
from imbrex._graph.rules import replacements
from imbrex._graph.rules.nodes import (
    dropout_arguments,
    equal,
    example,
    has_kernels,
    is_last_axis,
    is_row_major,
    is_tuple,
    name_of,
    shape,
)
from imbrex._padding import rules

_ELEMENTWISE = f"{rules.ACTIVATIONS} {rules.ARITHMETIC} {rules.CONVERSIONS} add mul".split()
_ALONG_ROWS = dict.fromkeys(rules.REDUCTIONS.split(), 1) | {"chunk": 2, "split": 2}  # Each has the place of its `dim`.
RESHAPES = "view", "reshape", "flatten"


def results_of(node: Node) -> Sequence[Any]:
    return example(node) if is_tuple(node) else [example(node)]


def is_part(node: Node) -> bool:
    return node.target is operator.getitem and is_tuple(node.args[0]) and isinstance(node.args[1], int)


def is_edited(node: Node) -> bool:
    is_set = any(name_of(user).endswith("_") for user in node.users)  # `requires_grad_` makes no new version.
    return is_set or any(isinstance(value, Tensor) and compat.version_of(value) > 0 for value in results_of(node))


def row_places(node: Node) -> list[int]:
    """Returns the places of the arguments that have a row for each of the result's, if the call is row-wise."""
    name, args = name_of(node), node.args
    if node.target in replacements.ROW_ARGUMENTS:
        return [place for place in replacements.ROW_ARGUMENTS[node.target] if args[place] is not None]
    if not args or any(len(shape(value)) > 1 for value in node.kwargs.values()):
        return []
    if name in _ELEMENTWISE:
        return [place for place, arg in enumerate(args) if len(shape(arg)) > 1]
    if name in _ALONG_ROWS:
        dim = node.kwargs.get("dim", args[_ALONG_ROWS[name]] if len(args) > _ALONG_ROWS[name] else None)
        return [0] * is_last_axis(dim, args[0])  # type: ignore[arg-type]
    if name in ("layer_norm", "rms_norm"):
        return [0] * (len(args) > 1 and isinstance(args[1], tuple | list) and len(args[1]) == 1)
    if name == "addmm":
        return [1] * (len(args) == 3 and len(shape(args[0])) <= 1)
    return [0] * (name in ("linear", *RESHAPES) or dropout_arguments(node) is not None)


def row_operands(node: Node) -> list[Node]:
    """Returns those arguments, if the call could run on packed rows and no one could tell."""
    if is_part(node):
        return node.all_input_nodes if row_operands(node.all_input_nodes[0]) else []
    places = row_places(node)
    operands: list[Any] = [node.args[place] for place in places]
    values = [*results_of(node), *map(example, operands)]
    if not operands or not all(isinstance(v, Tensor) and has_kernels(v) and v.dtype in FLOATS for v in values):
        return []
    keeps_layout = name_of(node) in ("chunk", "split") or all(map(is_row_major, results_of(node)))
    if not keeps_layout or is_edited(node) or (is_tuple(node) and not all(map(is_part, node.users))):
        return []
    if name_of(node) in RESHAPES:
        return (
            operands if equal(shape(node)[-1:], shape(operands[0])[-1:]) and values[0].dtype == values[1].dtype else []
        )
    is_also_whole = any(arg in operands for place, arg in enumerate(node.args) if place not in places)
    return operands if not is_also_whole and all(equal(v.shape[:-1], values[0].shape[:-1]) for v in values) else []
