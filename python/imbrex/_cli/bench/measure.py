"""Runs one workload for every implementation."""

import importlib.util
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import median

import torch

from imbrex._cli.bench.timing import Effort, Probe, Step, ratio, take_turns
from imbrex._cli.bench.workloads import AUTOCAST, BACKENDS, DTYPES, ONEDNN_INT8, Workload
from imbrex._runtime.precision import matmul_precision, precision


@dataclass(frozen=True)
class Result:
    workload: str
    type: str
    flops: float
    bytes: float
    seconds: dict[str, float]  # by implementation
    share: float  # the better imbrex's, of the fp32 ceiling or else of memory's
    speedup: float  # the better imbrex's, over the fastest rival in the same type; for int8, in fp32 or autocast
    over_fp32: float  # the same, over the fastest rival in fp32


def _beside_int8(workload: Workload) -> list[str]:
    """Without these instructions, stock leaves oneDNN for loops that take minutes."""
    features = torch.cpu.get_capabilities()
    has_bf16 = any(features.get(name) for name in ("avx512_bw", "avx_ne_convert", "bf16"))
    has_int8 = bool(features.get("avx512_vnni")) and not workload.is_model
    return [AUTOCAST] * has_bf16 + [ONEDNN_INT8] * has_int8


def _implementations(workload: Workload, kind: str, compiles: bool) -> list[str]:
    if workload.on_gpu:  # Triton's tuning takes a while, so it gets one type
        return ["stock", *["triton"] * (compiles and kind == "bf16"), "imbrex"]
    ours = ["imbrex", *["imbrex-compile"] * (compiles and workload.is_model)]
    if kind == "int8":
        return [*_beside_int8(workload), *ours]
    if kind == "high" or (kind != "fp32" and workload.is_model):  # stock's 16-bit step can take minutes
        return ours
    has_zentorch = workload.is_model and importlib.util.find_spec("zentorch") is not None
    return ["stock", *["stock-compile", *["zentorch"] * has_zentorch] * compiles, *ours]


def _warmed_up(workload: Workload, kind: str, implementation: str) -> Step | None:
    def step() -> object:
        rounding = precision("int8") if kind == "int8" else nullcontext()
        with matmul_precision("high" if kind == "high" else "highest"), rounding:
            return work()

    try:
        if implementation == "zentorch":
            importlib.import_module("zentorch")
        torch.manual_seed(0)
        work = workload.build(implementation, DTYPES[kind])
        step()
    except Exception as error:  # a rival's compiler fails in its own ways
        if implementation not in BACKENDS or implementation.startswith("imbrex"):
            raise
        print(
            f"{implementation} cannot run {workload.name}: {str(error).strip().partition(chr(10))[0]}", file=sys.stderr
        )
        return None
    return step


def measure(workload: Workload, ceiling: Probe, effort: Effort, compiles: bool) -> list[Result]:
    """One result for each of its types, which all take turns together."""
    if compiles:
        torch.compiler.reset()
    entries = [(kind, name) for kind in workload.types for name in _implementations(workload, kind, compiles)]
    steps = {f"{kind} {name}": step for kind, name in entries if (step := _warmed_up(workload, kind, name))}
    times = take_turns({"ceiling": ceiling.step, **steps}, effort)

    def of_type(kind: str) -> dict[str, list[float]]:
        return {name: times[key] for other, name in entries if other == kind and (key := f"{kind} {name}") in times}

    def fastest(kind: str, ours: bool) -> list[float]:
        steps = {name: seconds for name, seconds in of_type(kind).items() if name != ONEDNN_INT8}  # it is no layer
        found = [seconds for name, seconds in steps.items() if name.startswith("imbrex") == ours]
        if not found or (kind == "int8" and not ours):
            found.append(fastest("fp32", ours))
        return min(found, key=median)

    results = []
    for kind in workload.types:
        moved, ours = workload.elements * DTYPES[kind].itemsize, fastest(kind, ours=True)
        share = ratio(times["ceiling"], ours) * (workload.flops or moved) / ceiling.amount
        seconds = {name: median(values) for name, values in of_type(kind).items()}
        speedups = [ratio(fastest(rival, ours=False), ours) for rival in (kind, "fp32")]
        results.append(Result(workload.name, kind, workload.flops, moved, seconds, share, *speedups))
    return results
