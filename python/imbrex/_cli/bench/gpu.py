"""Defines the benchmark's workloads and ceilings on a GPU, and records for `optimize` where imbrex won."""

from dataclasses import replace
from functools import partial

import torch

from imbrex._cli.bench import workloads
from imbrex._cli.bench.measure import Result
from imbrex._cli.bench.timing import Probe, Step
from imbrex._cli.bench.workloads import Workload
from imbrex._runtime import measured
from imbrex._runtime.gpu.self_test import gpu_unsupported_reason
from imbrex._runtime.precision import matmul_precision

_FAMILIES = {"linear": "gemm", "matmul": "gemm", "attention": "attention", "adamw": "adamw"}

WORKLOADS = [
    *workloads.products(8192, 3072, 768, quick=True),
    *workloads.products(8192, 768, 768, quick=False),
    *workloads.products(4096, 4096, 4096, quick=False),
    workloads.attention((8, 12, 1024, 64), "attention", quick=True),
    workloads.attention((2, 16, 4096, 128), "attention-causal", quick=False, is_causal=True),
    *workloads.passes_over(65536, 1024, quick=True),
    *workloads.passes_over(8192, 1024, quick=False),
    workloads.adamw(12, 768),
]


def _family(name: str) -> str:
    return next((family for start, family in _FAMILIES.items() if name.startswith(start)), "vector")


def _built_on(device: torch.device, workload: Workload, implementation: str, kind: str) -> Step:
    with device:
        return workload.build(implementation, kind)


def placed(workload: Workload, device: torch.device) -> Workload:
    """Moves a workload to the device. It drops the types that have no kernel, since stock would be timed instead."""
    family = _family(workload.name)

    def has_kernel(kind: str) -> bool:
        with matmul_precision("high" if kind == "high" else "highest"):
            return not gpu_unsupported_reason(device, "vector" if family == "adamw" else family, workloads.DTYPES[kind])

    kinds = {"gemm": ("fp32", "high", "bf16", "fp16"), "adamw": ("fp32",)}.get(family, ("fp32", "bf16", "fp16"))
    build = partial(_built_on, device, workload)
    return replace(workload, build=build, types=tuple(filter(has_kernel, kinds)), on_gpu=True)


def probes(device: torch.device, side: int = 8192) -> dict[str, Probe]:
    """Returns the probes of a GPU's ceilings: one large matmul in cuBLAS, and a copy."""
    square = torch.randn(side, side, device=device)
    half, copy = square.half(), torch.empty_like(square)
    found = {
        "fp16_gflops": Probe(lambda: half @ half, 2 * side**3),
        "memory_gb_per_second": Probe(lambda: copy.copy_(square), 2 * square.nbytes),
    }
    for probe in found.values():
        probe.step()
    return found


def record(device: torch.device, results: list[Result]) -> None:
    """Stores each family's worst speed-up, if all of its workloads ran. The times include the host's."""
    missing = {workload.name for workload in WORKLOADS} - {result.workload for result in results}
    incomplete = set(map(_family, missing))
    speedups: dict[tuple[str, str], float] = {}
    for result in results:
        if (family := _family(result.workload)) not in incomplete:
            speedup = result.seconds["stock"] / result.seconds["imbrex"]
            speedups[family, result.type] = min(speedup, speedups.get((family, result.type), speedup))
    measured.record(device, speedups)
