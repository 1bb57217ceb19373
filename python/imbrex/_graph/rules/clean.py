"""Removes the nodes that do nothing but stand in a pattern's way."""

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from imbrex import _torch_compat as compat
from imbrex._graph.rules.nodes import dropout_arguments, equal, example, is_tensor, match, name_of, shape

_ON_SIZES = {"size", "getitem", "eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "floordiv", "mod"}


def drop_questions(graph: Graph) -> None:
    """Removes the nodes of questions such as `x.is_cpu`. Dynamo has answered those, and nothing uses the nodes."""
    for node in graph.nodes:
        if not node.users and node.target in (getattr, compat.is_functorch_active):
            graph.erase_node(node)


def _fixed_size(node: Node) -> int | None:
    """Returns the value of `x.size()[axis]` if it is the same in every call."""
    item = match(node, "getitem", "input index")
    sizes = example(item[0]) if item and type(item[1]) is int else None
    return sizes[item[1]] if item and isinstance(sizes, torch.Size) and type(sizes[item[1]]) is int else None


def _replace_with_number(node: Node, number: int) -> None:
    for user in list(node.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda used: number if used is node else used)


def share_sizes(graph: Graph) -> None:
    """Reads each changing size once, and no fixed one. Otherwise a tensor would be needed for its shape alone."""
    first: dict[Any, Node] = {}
    for node in graph.nodes:
        value = example(node)
        if isinstance(value, torch.SymInt) and first.setdefault(value.node.expr, node) is not node:
            node.replace_all_uses_with(first[value.node.expr])
        elif (size := _fixed_size(node)) is not None and all(user.op != "output" for user in node.users):
            _replace_with_number(node, size)
    for node in reversed(graph.nodes):
        is_number = (
            isinstance(example(node), torch.SymInt | torch.SymBool | torch.Size) or _fixed_size(node) is not None
        )
        if not node.users and name_of(node) in _ON_SIZES and is_number:
            graph.erase_node(node)


def _returns_its_input(node: Node) -> bool:
    if dropout := dropout_arguments(node):
        return isinstance(dropout[1], int | float) and dropout[1] == 0
    if name_of(node) == "reshape" and is_tensor(node.args[0]) and equal(shape(node), shape(node.args[0])):
        return all(name_of(user) in ("transpose", "permute") for user in node.users)  # They cannot tell it from a view.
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
