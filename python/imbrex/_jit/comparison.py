"""Compares a kernel with a PyTorch formula in float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from imbrex._runtime.precision import allows_high_precision
from imbrex._torch_compat import version_of

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Comparison:
    """Each error is the largest difference, as a share of the largest expected value."""

    errors: dict[str, float]
    tolerance: float

    def __str__(self) -> str:
        errors = ", ".join(f"{name} {error:.1e}" for name, error in self.errors.items())
        return f"errors against float64: {errors} (up to {self.tolerance:.0e} passes)"


def _error(name: str, actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        raise AssertionError(f"{name} has shape {list(actual.shape)}, but the formula's has {list(expected.shape)}")
    actual, expected = actual.detach().double(), expected.detach().double()
    alike = (actual == expected) | (actual.isnan() & expected.isnan())
    if alike.all():
        return 0.0
    return ((actual - expected)[~alike].abs().max() / expected.nan_to_num(0, 0, 0).abs().max()).item()


def _results(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    results = function(*inputs)
    return [results] if isinstance(results, Tensor) else list(results or ())


def compare(
    kernel: Callable[..., Any], formula: Callable[..., Any], inputs: Sequence[Tensor], gradients: bool
) -> Comparison:
    """Raises an AssertionError unless the kernel agrees with the formula.

    The formula may leave out the last outputs. If no input requires a gradient, those of all the floats are compared.
    """
    chosen = [t.requires_grad for t in inputs] if any(t.requires_grad for t in inputs) else [True] * len(inputs)
    wanted = [i for i, tensor in enumerate(inputs) if gradients and chosen[i] and tensor.is_floating_point()]
    ours = [tensor.detach().clone().requires_grad_(i in wanted) for i, tensor in enumerate(inputs)]
    exact = [
        (t.detach().double() if t.is_floating_point() else t.clone()).requires_grad_(t.requires_grad) for t in ours
    ]
    with torch.enable_grad():
        actual, expected = _results(kernel, ours), _results(formula, exact)
    if len(expected) > len(actual) or (actual and not expected):
        raise AssertionError(f"the kernel has {len(actual)} results, but the formula has {len(expected)}")
    pairs = {f"result {i}": pair for i, pair in enumerate(zip(actual, expected, strict=False))}
    pairs |= {
        f"argument {i}": (ours[i], exact[i]) for i in range(len(inputs)) if version_of(ours[i]) or version_of(exact[i])
    }
    errors = {name: _error(name, *pair) for name, pair in pairs.items()}
    if wanted:
        generator = torch.Generator().manual_seed(0)
        douts = [torch.randn(result.shape, generator=generator).to(result) for result in actual[: len(expected)]]
        found = torch.autograd.grad(actual[: len(douts)], [ours[i] for i in wanted], douts)
        known = torch.autograd.grad(expected, [exact[i] for i in wanted], douts, materialize_grads=True)
        for number, *pair in zip(wanted, found, known, strict=True):
            errors[f"gradient {number}"] = _error(f"gradient {number}", *pair)

    tensors = [*inputs, *actual]
    tolerances = [_TOLERANCES.get(tensor.dtype, 0) for tensor in tensors]
    comparison = Comparison(errors, max(*tolerances, 5e-3 if allows_high_precision(tensors[0].device) else 0))
    if not all(error <= comparison.tolerance for error in errors.values()):
        raise AssertionError(f"the kernel differs from the formula. Its {comparison}")
    return comparison
