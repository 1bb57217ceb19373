"""Runs one workload for every implementation."""

import importlib
import sys
from contextlib import nullcontext
from dataclasses import dataclass, field
from importlib.util import find_spec
from statistics import median

import torch

from imbrex import _torch_compat as compat
from imbrex._cli.bench.jobs import ALL_OPTIONS
from imbrex._cli.bench.timing import Effort, Probe, Step, ratio, take_turns
from imbrex._cli.bench.workloads import AUTOCAST, BACKENDS, INT8_TYPES, ONEDNN_INT8, Workload
from imbrex._runtime.matrix_units import has_cpu_instructions
from imbrex._runtime.precision import matmul_precision, precision


@dataclass(frozen=True)
class Result:
    workload: str
    type: str
    flops: float
    bytes: float
    seconds: dict[str, float]  # It has a time for each implementation.
    share: float  # The faster form of imbrex reaches this share of the fp32 ceiling, or else of memory's.
    speedup: float  # It is over the fastest rival in the same type. `_rival_types` has the exceptions.
    over_fp32: float  # It is the speed-up over the fastest rival in fp32.
    rival: str = ""  # `speedup` is measured against this rival.
    rival_seconds: float = 0
    # Each form of imbrex has its own speed-up over that rival.
    speedups: dict[str, float] = field(default_factory=dict)


def _beside_int8() -> list[str]:
    """Returns the rivals of int8 that this CPU has instructions for. Without them, stock's loops take minutes."""
    features = torch.cpu.get_capabilities()
    has_bf16 = any(features.get(name) for name in ("avx512_bw", "avx_ne_convert", "bf16"))
    has_int8 = bool(features.get("avx512_vnni")) and compat.int8_product is not None
    return [AUTOCAST] * has_bf16 + [ONEDNN_INT8] * has_int8


def _implementations(workload: Workload, kind: str, compiles: bool) -> list[str]:
    if workload.on_gpu:  # Triton's tuning takes a while, so it gets one type.
        return ["stock", *["triton"] * (compiles and kind == "bf16"), "imbrex"]
    if workload.is_inference:  # Without bf16 instructions, stock would take minutes over a model in bf16.
        has_rival = kind == "fp32" or (
            kind == "bf16" and (has_cpu_instructions(torch.bfloat16) or not workload.is_model)
        )
        return [*["stock"] * has_rival, "imbrex"]
    if not workload.is_model:
        compiles &= kind == "fp32" and not workload.flops  # Inductor's matmuls and attention are stock's own.
        rivals = {"int8": _beside_int8(), "high": []}.get(kind, workload.rivals[: 1 + compiles])
        return [*rivals, "imbrex"]
    if kind == "int8":
        return [ALL_OPTIONS]
    first = workload.rivals[0]
    others = [*workload.rivals[1:], *["zentorch"] * (first == "stock" and find_spec("zentorch") is not None)]
    autocasts = has_cpu_instructions(torch.bfloat16)  # Without them, autocast is slower than fp32.
    return [first, *[f"{first}-autocast"] * autocasts, *others * compiles, "imbrex", ALL_OPTIONS]


def _rival_types(workload: Workload, kind: str) -> list[str]:
    """Returns the other types whose rivals count for this one too, since their numbers are at least as wide."""
    if workload.is_inference and kind != "fp32":
        return ["fp32", "bf16"]
    return ["fp32"] if kind in ("high", "int8") else []


def _warmed_up(workload: Workload, kind: str, implementation: str) -> Step | None:
    def step() -> object:
        rounding = precision("int8") if kind in INT8_TYPES else nullcontext()
        with matmul_precision("high" if kind == "high" else "highest"), rounding:
            return work()

    try:
        if implementation == "zentorch":
            importlib.import_module("zentorch")
        torch.manual_seed(0)
        work = workload.build(implementation, kind)
        for _ in range(workload.warm_up_steps):
            step()
    except Exception as error:  # A rival's compiler may raise anything.
        if implementation not in BACKENDS:
            raise
        print(
            f"{implementation} cannot run {workload.name}: {str(error).strip().partition(chr(10))[0]}", file=sys.stderr
        )
        return None
    return step


def measure(workload: Workload, ceiling: Probe, effort: Effort, compiles: bool) -> list[Result]:
    """Returns one result for each of the workload's types, which all take turns together."""
    if compiles:
        torch.compiler.reset()
    entries = [(kind, name) for kind in workload.types for name in _implementations(workload, kind, compiles)]
    steps = {f"{kind} {name}": step for kind, name in entries if (step := _warmed_up(workload, kind, name))}
    times = take_turns({"ceiling": ceiling.step, **steps}, effort)

    def of_type(kind: str) -> dict[str, list[float]]:
        return {name: times[key] for other, name in entries if other == kind and (key := f"{kind} {name}") in times}

    def fastest(kind: str, ours: bool) -> tuple[str, list[float]]:
        found = [
            (f"{name}-bf16" if each == "bf16" and workload.is_inference else name, seconds)
            for each in [kind, *([] if ours else _rival_types(workload, kind))]
            for name, seconds in of_type(each).items()
            if name.startswith("imbrex") == ours and name != ONEDNN_INT8  # That is only three matmuls, and not a layer.
        ]
        return min(found, key=lambda entry: median(entry[1]))

    results = []
    for kind in workload.types:
        moved, (_, ours) = workload.bytes_moved(kind), fastest(kind, ours=True)
        share = ratio(times["ceiling"], ours) * (workload.flops or moved) / ceiling.amount
        seconds = {name: median(values) for name, values in of_type(kind).items()}
        rival, theirs = fastest(kind, ours=False)
        best = ratio(theirs, ours), ratio(fastest("fp32", ours=False)[1], ours)
        each = {name: ratio(theirs, values) for name, values in of_type(kind).items() if name.startswith("imbrex")}
        results.append(
            Result(workload.name, kind, workload.flops, moved, seconds, share, *best, rival, median(theirs), each)
        )
    return results
