"""Orthogonalises updates for Muon, by Newton-Schulz iteration."""

from collections.abc import Sequence

from torch import Tensor

from imbrex._dispatch.operator import PRECISION, operator
from imbrex._dispatch.run import Run


@operator(
    f"orthogonalise_(Tensor(a!) updates, float[] coefficients, int steps, float eps, {PRECISION}) -> ()",
    "muon",
    can_be_planned=False,
)
def orthogonalise_(run: Run, updates: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> None:
    """`updates` is a contiguous batch of float32 matrices."""
    a, b, c = coefficients
    run("orthogonalise", matrices=updates, a=a, b=b, c=c, steps=steps, epsilon=eps)
