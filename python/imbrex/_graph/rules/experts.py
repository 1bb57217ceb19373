"""Finds a library's own operator for experts' products, which it may trace in place of stock's."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, Node

from imbrex import _torch_compat as compat
from imbrex._graph.rules import replacements
from imbrex._graph.rules.nodes import example, has_kernels, is_tensor, match, shape
from imbrex._runtime.target import is_gpu


@cache
def _is_grouped_product(operator: Any) -> bool:
    """A name is not enough, so it is tried on small whole numbers."""
    with compat.without_fake_tensors(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        input, weight = (torch.arange(count, dtype=torch.float32, device="cpu") % 7 for count in (40, 192))
        input, weight, ends = input.view(5, 8), weight.view(3, 8, 8), input.new_tensor([2, 2, 5], dtype=torch.int32)
        try:
            return bool(operator(input, weight, ends).equal(torch.cat([input[:2] @ weight[0], input[2:] @ weight[2]])))
        except Exception:
            return False


def _foreign_operands(node: Node) -> tuple[Any, ...] | None:
    """Returns the input, the weight and the groups' ends, if the node is a library's grouped product on a CPU."""
    if not compat.is_foreign_operator(node.target) or "grouped_mm" not in str(node.target):
        return None
    operands = (*node.args, *node.kwargs.values())
    return operands if _suit(operands) and _is_grouped_product(node.target) else None


def _suit(operands: Sequence[Any]) -> bool:
    if not all(map(is_tensor, operands)) or [len(shape(each)) for each in operands] != [2, 3, 1]:
        return False
    input, weight, ends = map(example, operands)
    fits = input.is_cpu and input.dtype == weight.dtype and ends.dtype == torch.int32
    return bool(fits and has_kernels(input) and not is_gpu(input.device))


def grouped_operands(node: Node) -> tuple[Any, ...] | None:
    """Does the same for a grouped product in any spelling."""
    if node.target is replacements.grouped_mm:
        return node.args
    given = match(node, "_grouped_mm", "input mat2", offs=None, bias=None, out_dtype=None)
    given = given or match(node, "grouped_mm", "mat_a mat_b", offs=None, bias=None, out_dtype=None)
    if given is None:
        return _foreign_operands(node)
    return (*given[:3],) if given[3:] == [None, None] and _suit(given[:3]) else None


def take_grouped_products(graph: Graph) -> None:
    for node in graph.nodes:
        if (operands := _foreign_operands(node)) and example(node).dtype == torch.float32:
            node.target, node.args, node.kwargs = replacements.grouped_mm, operands, {}
