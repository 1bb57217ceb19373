"""Gives small problems for each family of kernels, and measures their errors against float64 PyTorch on the CPU."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex import functional
from imbrex._runtime.precision import allows_high_precision, in_this_thread

_ATTENTION = "scaled_dot_product_attention"


class Case(NamedTuple):
    operator: str
    arguments: list[Any]  # A list stands for a random tensor of that shape.
    options: dict[str, Any] = {}  # noqa: RUF012
    fp8: str = ""  # It names the FP8 format of the gradients.


def cases(family: str) -> list[Case]:
    """Returns cases with ragged and whole tiles, which are large enough to go round each pipeline."""
    classes = torch.arange(20, device="cpu") * 7 % 50
    return {
        "vector": [
            Case("gelu", [[9, 131]]),
            Case("add", [[4, 7, 32], [7, 1]]),
            Case("layer_norm", [[19, 520], (520,), [520], [520]]),
            Case("softmax", [[5, 197], -1]),
            Case("cross_entropy", [[20, 50], classes]),
            Case("embedding", [classes % 9, [50, 24]]),
        ],
        "gemm": [
            Case("linear", [[50, 264], [40, 264], [40]]),
            Case("linear", [[140, 72], [136, 72]]),
            Case("matmul", [[2, 37, 29], [29, 41]]),
        ],
        "fp8": [Case("linear", [[50, 840], [40, 840], [40]], fp8=gradients) for gradients in ("e4m3", "e5m2")],
        "attention": [
            Case(_ATTENTION, [[heads, length, size]] * 3, {"is_causal": True})
            for heads, length, size in [(2, 70, 24), (1, 140, 64), (1, 140, 128)]
        ],
    }[family]


def tolerance(device: torch.device, dtype: torch.dtype, fp8: str = "") -> float:
    """Allows several roundings of the type. A wrong index or layout gives errors near 1."""
    if fp8:
        return 0.05 if fp8 == "e4m3" else 0.07
    if dtype == torch.float32:
        return 2e-3 if allows_high_precision(device) else 1e-5
    return 4 * torch.finfo(dtype).eps


def error(case: Case, device: torch.device, dtype: torch.dtype) -> float:
    """Returns the largest relative error of the result and the gradients, or NaN."""
    generator = torch.Generator().manual_seed(0)

    def random(shape: Any) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)

    def both_ways(function: Any, where: torch.device | str, kind: torch.dtype) -> list[Tensor]:
        def placed(value: Any) -> Any:
            if isinstance(value, list):
                return random(value).to(where, kind).requires_grad_()
            return value.to(where) if isinstance(value, Tensor) else value

        generator.manual_seed(0)
        arguments = list(map(placed, case.arguments))
        result = function(*arguments, **case.options)
        inputs = [value for value in arguments if isinstance(value, Tensor) and value.requires_grad]
        return [result, *torch.autograd.grad(result, inputs, random(result.shape).to(where, result.dtype))]

    with in_this_thread(case.fp8):
        ours = both_ways(getattr(functional, case.operator), device, dtype)
    exact = both_ways(getattr(F, case.operator, None) or getattr(torch, case.operator), "cpu", torch.float64)
    errors = [(got.cpu().double() - want).norm() / want.norm() for got, want in zip(ours, exact, strict=True)]
    return torch.stack(errors).max().item()
