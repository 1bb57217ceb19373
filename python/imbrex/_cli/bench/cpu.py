"""Records for `optimize` where imbrex beat stock's matrix unit on a CPU."""

from imbrex._cli.bench.measure import Result
from imbrex._cli.bench.workloads import DTYPES, OPERATORS
from imbrex._runtime import matrix_units, measured
from imbrex._runtime.target import CPU

_WORKLOADS = {
    family: {workload.name for workload in OPERATORS if workload.name.startswith(starts)}
    for family, starts in {"gemm": ("linear", "matmul"), "attention": ("attention",)}.items()
}


def _least_speedups(results: list[Result]) -> dict[tuple[str, str], float]:
    """Returns the worst speed-up of each type that stock has a unit for, in each family whose workloads all ran."""
    units = {dtype for dtype in DTYPES.values() if matrix_units.stock_has_unit(dtype)}
    timed, least = {result.workload for result in results}, dict[tuple[str, str], float]()
    for family, names in _WORKLOADS.items():
        for result in results if units and names <= timed else ():
            if result.workload in names and (result.type == "int8" or DTYPES[result.type] in units):
                least[family, result.type] = min(result.speedup, least.get((family, result.type), result.speedup))
    return least


def has_verdicts(results: list[Result]) -> bool:
    return bool(_least_speedups(results))


def record(results: list[Result]) -> list[str]:
    """Stores each type's worst speed-up in each family, and returns a line about each."""
    least = _least_speedups(results)
    measured.record(CPU, least)
    return [
        f"{kind} {'products' if family == 'gemm' else family}: {speedup:.2f}x stock at worst, so optimize "
        + ("takes that work from stock's matrix unit" if speedup > 1 else "does not displace stock's matrix unit")
        for (family, kind), speedup in least.items()
    ]
