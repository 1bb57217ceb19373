"""Finds a library's own operator for experts' products, which it may trace in place of stock's."""

from functools import cache
from typing import Any

import torch
from torch.fx import Graph

from imbrex import _torch_compat as compat
from imbrex._graph.rules import replacements
from imbrex._graph.rules.nodes import example, has_kernels, is_tensor, shape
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


def take_grouped_products(graph: Graph) -> None:
    for node in graph.nodes:
        if not compat.is_foreign_operator(node.target) or "grouped_mm" not in str(node.target):
            continue
        operands = (*node.args, *node.kwargs.values())
        if all(map(is_tensor, operands)) and [len(shape(each)) for each in operands] == [2, 3, 1]:
            input, weight, ends = map(example, operands)
            fits = input.is_cpu and input.dtype == weight.dtype == torch.float32 and ends.dtype == torch.int32
            fits = fits and has_kernels(input) and not is_gpu(input.device)
            if fits and _is_grouped_product(node.target):
                node.target, node.args, node.kwargs = replacements.grouped_mm, operands, {}
