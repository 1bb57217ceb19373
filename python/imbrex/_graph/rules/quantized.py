"""Traced, a quantised parameter widens itself. This gives the calls that read it the blocks instead."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from imbrex._graph.rules import replacements
from imbrex._graph.rules.experts import grouped_operands
from imbrex._graph.rules.nodes import example, has_kernels, is_barrier, is_tensor, linear_arguments, match, shape
from imbrex._ops.quantized import dequantize, linear_on_blocks


class _Widened(NamedTuple):
    """Holds the arguments of `dequantize`."""

    blocks: Node
    columns: Any
    dtype: torch.dtype
    scales: Node | None
    format: str


def _transposed(node: Any) -> Any:
    """Returns the tensor whose last two axes the node swaps, or None."""
    rank = len(shape(node))
    if getattr(node, "target", None) is getattr:
        return node.args[0] if node.args[1] == "mT" or (node.args[1] == "T" and rank == 2) else None
    if swap := match(node, "transpose", "input dim0 dim1"):
        are_last = rank > 1 and {axis % rank for axis in swap[1:] if type(axis) is int} == {rank - 2, rank - 1}
        return swap[0] if are_last else None
    return node.args[0] if match(node, "t") else None


def _widened(weight: Any, is_transposed: bool = False) -> _Widened | None:
    """Says what the weight was widened from, if it has been transposed since, or else if it has not."""
    if (inner := _transposed(weight)) is not None:
        return _widened(inner, not is_transposed)
    return _Widened(*weight.args) if getattr(weight, "target", None) is dequantize.op and not is_transposed else None


Call = tuple[Callable[..., Any], tuple[Any, ...]]  # It has a replacement and its arguments.


def _adapted_layer(node: Node) -> Call | None:
    if node.target is not replacements.lora or not (weight := _widened(node.args[5])):
        return None
    return replacements.lora, (*node.args[:5], weight.blocks, *node.args[6:8], weight.scales, weight.format)


def _layer(node: Node) -> Call | None:
    layer = linear_arguments(node)
    if not layer or not (weight := _widened(layer.weight)) or not has_kernels(example(layer.input)):
        return None
    arguments = layer.input, weight.blocks, layer.bias, example(node).dtype, weight.scales, weight.format
    return replacements.quantized_linear, arguments


def _experts(node: Node) -> Call | None:
    if not (operands := grouped_operands(node)) or not (stack := _widened(operands[1], is_transposed=True)):
        return None
    input, _, ends = operands
    return replacements.quantized_experts, (input, stack.blocks, stack.columns, ends, stack.scales, stack.format)


def _chosen_experts(node: Node) -> Call | None:
    if not (item := match(node, "getitem", "input index")) or len(shape(item[0])) != 3:
        return None
    stack, index = item
    if type(index) is not int and not (is_tensor(index) and example(index).dtype == torch.int64):
        return None
    for is_transposed in False, True:
        if source := _widened(stack, is_transposed):
            return replacements.chosen_experts, (index, is_transposed, *source)
    return None


def _embedding(node: Node) -> Call | None:
    options = {"padding_idx": None, "max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False, "sparse": False}
    if node.target is not F.embedding or not (given := match(node, "embedding", "input weight", **options)):
        return None
    indices, weight, _, max_norm, *_ = given
    table = _widened(weight) if max_norm is None else None
    return table and (replacements.quantized_rows, (indices, *table))


def read_blocks(graph: Graph) -> None:
    if not graph.find_nodes(op="call_function", target=dequantize.op):
        return
    for node in graph.nodes:
        if call := _adapted_layer(node) or _layer(node) or _experts(node) or _chosen_experts(node) or _embedding(node):
            _replace(node, *call)
    for node in reversed(graph.nodes):
        if not node.users and (node.target is dequantize.op or _transposed(node)):
            graph.erase_node(node)


def _replace(node: Node, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    node.target, node.args, node.kwargs = function, arguments, {}


def _move_up(node: Any) -> None:
    """Moves the making of a weight's operand as far ahead as it can go, so that it keeps no layers from being fused."""
    if not isinstance(node, Node) or node.op == "placeholder":
        return
    for used in node.all_input_nodes:
        _move_up(used)
    place = node
    while place.prev.op.startswith("call") and place.prev not in node.all_input_nodes and not is_barrier(place.prev):
        place = place.prev
    if place is not node:
        place.prepend(node)


def open_products(graph: Graph) -> None:
    """Shows the rules for frozen layers the products that `linear_in_type` has traced, which widen nothing."""
    for node in graph.find_nodes(op="call_function", target=linear_on_blocks.op):
        _, blocks, _, _, scales, _ = arguments = (*linear_on_blocks.own_arguments(node.args),)
        _replace(node, replacements.quantized_linear, arguments)
        _move_up(blocks)
        _move_up(scales)
