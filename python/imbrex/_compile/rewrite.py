"""Applies a rule's proposals to a graph, where that is safe."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from imbrex._compile import fused
from imbrex._compile.nodes import example, has_kernels, is_tensor, name_of
from imbrex._ops.eligibility import FLOATS, MAX_DIMENSIONS, device_unsupported_reason
from imbrex._ops.routes import is_forced
from imbrex._runtime.matrix_units import why_stock_multiplies

_SMALL = 1 << 12  # elements, below which stock's calls are faster than a fused one
_UPDATES = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift"
_IN_PLACE = {"setitem", "delitem", *(f"i{name}" for name in _UPDATES)}
# Those whose last argument is `inplace`.
_FLAGGED = {"relu", "relu6", "rrelu", "leaky_relu", "elu", "selu", "celu", "silu", "mish", "threshold"}
_FLAGGED |= {"hardswish", "hardsigmoid", "hardtanh", "dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}


@dataclass
class Rewrite:
    """`function(*args, **kwargs)` computes `outputs`, and replaces all that lies between them and its arguments."""

    outputs: list[Node]
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    kept: tuple[Node, ...] = ()  # what the arguments were made from, if the old nodes use that too


Rule = Callable[[Node], Rewrite | None]


def _is_barrier(node: Node) -> bool:
    """Whether it might change a tensor or a global mode, so that nothing may move across it."""
    if isinstance(example(node), int | float | torch.SymInt | torch.SymFloat | torch.Size):
        return False
    if node.op == "call_module":
        return True
    if (
        node.op not in ("call_function", "call_method")
        or getattr(node.target, "__module__", "") == "imbrex._compile.fused"
    ):
        return False
    name = name_of(node)
    writes = name in _IN_PLACE or (name.endswith("_") and name not in ("and_", "or_", "not_"))
    in_place_flag = "out" in node.kwargs or node.kwargs.get("inplace") or (name in _FLAGGED and node.args[-1] is True)
    return not name or name.startswith("_") or writes or bool(in_place_flag)


def _replaced(rewrite: Rewrite, inputs: set[Node]) -> set[Node]:
    found: set[Node] = set()
    waiting = list(rewrite.outputs)
    while waiting:
        node = waiting.pop()
        if node not in found and node not in inputs and is_tensor(node):
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _place(rewrite: Rewrite) -> tuple[Node, set[Node]] | None:
    """The node after which the call can stand, and the nodes that it replaces."""
    inputs = set(rewrite.kept)
    map_arg((rewrite.args, rewrite.kwargs), inputs.add)
    replaced = _replaced(rewrite, inputs)
    values = [example(node) for node in replaced | inputs if is_tensor(node)]
    if not all(has_kernels(value) and value.dim() <= MAX_DIMENSIONS for value in values):
        return None
    if len({value.dtype for value in values} - {torch.bool}) > 1:  # autocast or promotion is at work
        return None
    family, floats = (
        "gemm" if rewrite.function in fused.PRODUCTS else "vector",
        [v for v in values if v.dtype in FLOATS],
    )
    if len({value.device for value in values}) > 1 or any(device_unsupported_reason(value, family) for value in floats):
        return None
    is_small = all(statically_known_true(value.numel() < _SMALL) for value in values)
    has_faster_unit = family == "gemm" and any(why_stock_multiplies(v.device, family, v.dtype) for v in floats)
    if (is_small or has_faster_unit) and not is_forced():
        return None

    anchor = max([min(rewrite.outputs), *inputs])
    for node in replaced:
        others = [user for user in node.users if user not in replaced]
        if node.op == "placeholder" or (others and (node not in rewrite.outputs or min(others) <= anchor)):
            return None
    node, end = min(replaced), max([anchor, *replaced])
    while node is not end:
        node = node.next
        if node not in replaced and _is_barrier(node):
            return None
    return anchor, replaced


def apply(rule: Rule, graph: Graph) -> None:
    erased: set[Node] = set()
    for node in list(graph.nodes):
        if node in erased or not is_tensor(node) or (rewrite := rule(node)) is None:
            continue
        if (place := _place(rewrite)) is None:
            continue
        anchor, replaced = place
        with graph.inserting_before(anchor.next):
            call = graph.call_function(rewrite.function, rewrite.args, rewrite.kwargs)
            for index, output in enumerate(rewrite.outputs):
                result = call if len(rewrite.outputs) == 1 else graph.call_function(operator.getitem, (call, index))
                result.meta = dict(output.meta)
                output.replace_all_uses_with(result)
        for old in sorted(replaced, reverse=True):
            graph.erase_node(old)
        erased |= replaced
