"""Reaches into the backward pass, where no mode is on, through hooks on the nodes that a forward pass has made."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._dispatch.operator import ImbrexFunction
from imbrex._eager.mode import route_backward_pass
from imbrex._profile.stock_timing import time_node


def _nodes(outputs: Any, first_number: int) -> Iterator[Any]:
    with compat.without_overrides():
        waiting = [leaf.grad_fn for leaf in compat.tree_leaves(outputs) if isinstance(leaf, Tensor)]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node.next_functions and compat.node_number(node) >= first_number:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            yield node


def hook_nodes(outputs: Any, first_number: int, routes: bool, times: bool, fuses_loss: bool) -> None:
    """Hooks the nodes that were made from `first_number` on.

    `routes` sends the matmuls in other people's autograd.Functions to imbrex, and `times` times all nodes but ours.
    """
    for node in _nodes(outputs, first_number):
        is_python = isinstance(node, compat.PythonNode)
        if is_python and issubclass(compat.function_of(node), ImbrexFunction):
            continue
        if times:
            time_node(node)
        if routes and is_python and not compat.is_reentrant_checkpoint(node):
            route_backward_pass(node, fuses_loss)
