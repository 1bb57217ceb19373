"""Removes the nodes that do nothing but stand in a pattern's way."""

from typing import Any

import torch
from torch.fx import Graph, Node

from imbrex._graph.rules.nodes import dropout_arguments, example, is_tensor, match, name_of


def share_sizes(graph: Graph) -> None:
    """Reads each changing size once. Otherwise an intermediate tensor would be needed for its shape alone."""
    first: dict[Any, Node] = {}
    for node in graph.nodes:
        value = example(node)
        if isinstance(value, torch.SymInt) and first.setdefault(value.node.expr, node) is not node:
            node.replace_all_uses_with(first[value.node.expr])
    for node in reversed(graph.nodes):
        if (
            not node.users
            and name_of(node) in ("size", "getitem")
            and isinstance(example(node), torch.SymInt | torch.Size)
        ):
            graph.erase_node(node)


def _returns_its_input(node: Node) -> bool:
    if dropout := dropout_arguments(node):
        return isinstance(dropout[1], int | float) and dropout[1] == 0
    converts = node.op == "call_method" and (
        match(node, "float")
        or match(node, "type_as", "input other")
        or match(node, "type", "input dtype")
        or match(node, "to", device=None, dtype=None)
    )
    if not converts or not is_tensor(node) or not is_tensor(node.args[0]):
        return False
    before, after = example(node.args[0]), example(node)
    return bool(before.dtype == after.dtype and before.device == after.device)


def drop_identities(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.args and _returns_its_input(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
