"""What `optimize` learns from the benchmark, on a CPU where stock has a matrix unit."""

from imbrex._cli.bench.measure import Result
from imbrex._cli.bench.workloads import DTYPES, OPERATORS
from imbrex._runtime import matrix_units, measured
from imbrex._runtime.target import CPU

_PRODUCTS = {workload.name for workload in OPERATORS if workload.name.startswith(("linear", "matmul"))}


def has_verdicts(results: list[Result]) -> bool:
    return bool(matrix_units.MATRIX_UNITS) and {result.workload for result in results} >= _PRODUCTS


def record(results: list[Result]) -> list[str]:
    """A type counts as faster only if it won on every product. Returns a line for each."""
    units, products = matrix_units.MATRIX_UNITS, [result for result in results if result.workload in _PRODUCTS]
    kinds = dict.fromkeys(result.type for result in products if result.type == "int8" or DTYPES[result.type] in units)
    least = {kind: min(result.speedup for result in products if result.type == kind) for kind in kinds}
    measured.record(CPU, {("gemm", kind): speedup for kind, speedup in least.items()})
    return [
        f"{kind} products: {speedup:.2f}x stock at worst, so optimize "
        + ("takes them from stock's matrix unit" if speedup > 1 else "does not displace stock's matrix unit")
        for kind, speedup in least.items()
    ]
