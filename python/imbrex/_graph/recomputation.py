"""A checkpoint computes its graph again only for what that saves, so the last products' results are never read."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch.fx import Graph, Node

from imbrex._graph.rules import replacements
from imbrex._graph.rules.nodes import is_tensor, name_of
from imbrex._ops.linear import results
from imbrex._runtime.native import native
from imbrex._runtime.steps import setting

_SAVE_NO_VALUES = "add", "dropout", "view", "reshape", "to", "contiguous"
_END_IN_A_PRODUCT = (
    F.linear,
    replacements.activated_linear,
    replacements.mlp,
    replacements.lora,
    replacements.quantized_linear,
)


def _is_only_returned(node: Node) -> bool:
    return all(
        user.op == "output" or (name_of(user) in _SAVE_NO_VALUES and is_tensor(user) and _is_only_returned(user))
        for user in node.users
    )


def last_products(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target in _END_IN_A_PRODUCT and _is_only_returned(node)]


def without_result_when_repeated(product: Any) -> Callable[..., Any]:
    def last_product(*args: Any, **options: Any) -> Any:
        return native.call_between([setting(results, "are_unread", results.is_repeating)], product, args, options)

    return last_product
