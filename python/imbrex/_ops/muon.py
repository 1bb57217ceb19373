"""Orthogonalises an update for Muon, by Newton-Schulz iteration in float32."""

from collections.abc import Sequence

from torch import Tensor

from imbrex._dispatch.operator import operator
from imbrex._dispatch.run import Run
from imbrex._ops.matmul import matmul

# Each step on the Gram matrix alone multiplies its rounding errors by twelve, so it is soon formed again.
_MOST_GRAM_STEPS = 3


@operator(
    "orthogonalise(Tensor update, float[] coefficients, int steps, float eps) -> Tensor", "muon", can_be_planned=False
)
def orthogonalise(run: Run, update: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """A step multiplies X by a polynomial P of X Xᵀ. For a wide X, several P are multiplied together first."""

    def product(left: Tensor, right: Tensor) -> Tensor:
        return matmul.function(run, left, right)  # type: ignore[no-any-return]

    (a, b, c), is_tall = coefficients, update.shape[0] > update.shape[1]
    x: Tensor = update / update.norm().clamp(min=eps)
    stride = _MOST_GRAM_STEPS if 2 * max(x.shape) > 3 * min(x.shape) else 1
    for first in range(0, steps, stride):
        gram, total = product(x.T, x) if is_tall else product(x, x.T), None
        for left in reversed(range(min(stride, steps - first))):
            polynomial = product(gram, gram).mul_(c).add_(gram, alpha=b)
            polynomial.diagonal().add_(a)
            total = polynomial if total is None else product(polynomial, total)
            if left > 0:
                gram = product(polynomial, product(gram, polynomial))
        assert total is not None
        x = product(x, total.T) if is_tall else product(total, x)
    return x
