"""Gives the calls that no rule took the same treatment as `optimize` does."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint, noop_context_fn

from imbrex._compile.nodes import is_tensor
from imbrex._eager.mode import OPENED, RoutingMode, region
from imbrex._ops.routes import ROUTES

_OPERATORS: dict[Any, Any] = {operator.add: torch.add, operator.mul: torch.mul, operator.matmul: torch.matmul}


def _routed(stock: Callable[..., Any]) -> Callable[..., Any]:
    route = ROUTES[_OPERATORS.get(stock, stock)]

    def call(*args: Any, **options: Any) -> Any:
        if stock in _OPERATORS and not isinstance(args[0], Tensor):  # a number comes first
            args = args[::-1]
        return route.take(stock, args, options)

    call.__name__ = f"routed_{route.name}"
    return call


def _opened(stock: Callable[..., Any]) -> Callable[..., Any]:
    def opened(*args: Any, **options: Any) -> Any:
        with RoutingMode(region()):
            return stock(*args, **options)

    return opened


def checkpointed(block: GraphModule, *args: Any, **ignored: Any) -> Any:
    """Dynamo's own node leaves it to a compiler to draw the same dropout masks again."""
    contexts = block.meta.get("_checkpoint_context_fn", noop_context_fn)
    return checkpoint(block, *args, use_reentrant=False, context_fn=contexts)


def _replacement(node: Node) -> Callable[..., Any] | None:
    stock: Any = node.target
    if node.op == "call_method":
        stock = getattr(Tensor, stock, None) if is_tensor(node.args[0]) else None
    elif node.op != "call_function":
        return None
    if getattr(stock, "__name__", "") == "tag_activation_checkpoint":
        return checkpointed
    if stock in OPENED:
        return _opened(stock)
    return _routed(stock) if _OPERATORS.get(stock, stock) in ROUTES and is_tensor(node) else None


def reroute(graph: Graph) -> None:
    for node in graph.nodes:
        if replacement := _replacement(node):
            node.op, node.target = "call_function", replacement
