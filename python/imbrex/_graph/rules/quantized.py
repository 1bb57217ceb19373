"""Traced, a quantised layer widens its weight. This gives its products the blocks instead."""

from typing import Any

from torch.fx import Graph, Node

from imbrex._graph.rules import replacements
from imbrex._graph.rules.nodes import example, has_kernels, linear_arguments, match, name_of
from imbrex._ops.quantized import dequantize


def _transposed(node: Any) -> Any:
    is_attribute = getattr(node, "target", None) is getattr and node.args[1] in ("T", "mT")
    return node.args[0] if is_attribute or match(node, "t") else None


def _blocks_of(weight: Any) -> Node | None:
    while (inner := _transposed(_transposed(weight))) is not None:
        weight = inner
    return weight.args[0] if getattr(weight, "target", None) is dequantize.op else None


def read_blocks(graph: Graph) -> None:
    for node in graph.nodes:
        if node.target is replacements.lora and (blocks := _blocks_of(node.args[5])):
            node.update_arg(5, blocks)
        elif (
            (layer := linear_arguments(node))
            and (blocks := _blocks_of(layer.weight))
            and has_kernels(example(layer.input))
        ):
            node.target, node.kwargs = replacements.quantized_linear, {}
            node.args = layer.input, blocks, layer.bias, example(node).dtype
    for node in reversed(graph.nodes):
        if not node.users and (node.target is dequantize.op or name_of(node) == "t" or _transposed(node)):
            graph.erase_node(node)
