"""`imbrex bench`."""

import argparse
import importlib
from dataclasses import asdict
from functools import partial
from statistics import median

import torch

from imbrex._command import files
from imbrex._command.bench.measure import Result, measure
from imbrex._command.bench.timing import Effort, Step, arithmetic_probe, memory_probe, ratio, take_turns
from imbrex._command.bench.workloads import WORKLOADS, Workload
from imbrex._command.errors import UsageError
from imbrex._pool import empty_cache
from imbrex._runtime import target

QUICK, FULL = Effort(5, 0.05, 2.5), Effort(9, 0.2, 90)
_COLUMNS = "stock", "stock-compile", "imbrex", "imbrex-compile"
_CHART_FORMATS = ".png", ".svg", ".pdf"


def _chosen(args: argparse.Namespace) -> list[Workload]:
    if not args.only:
        return [workload for workload in WORKLOADS if workload.quick or not args.quick]
    for text in args.only:
        if not any(text in workload.name for workload in WORKLOADS):
            raise UsageError(f"no workload's name holds {text!r}. They are: {'; '.join(w.name for w in WORKLOADS)}")
    return [workload for workload in WORKLOADS if any(text in workload.name for text in args.only)]


def _row(result: Result) -> str:
    times = "".join(
        f"{result.seconds[name] * 1e3:15.2f}" if name in result.seconds else f"{'':15}" for name in _COLUMNS
    )
    others = "".join(
        f"  {name} {seconds * 1e3:.2f}" for name, seconds in result.seconds.items() if name not in _COLUMNS
    )
    ratios = f"{result.share:9.0%}{result.speedup:8.2f}x{result.over_fp32:9.2f}x"
    return f"{result.workload:32}{result.type:5}{times}{ratios}{others}"


def _on_threads(count: int, step: Step) -> None:
    torch.set_num_threads(count)
    step()


def _scaling(effort: Effort) -> dict[str, dict[int, float]]:
    """The speed-up over one thread, on the same work."""
    most = torch.get_num_threads()
    counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
    speedups = {}
    for name in "linear 3152x768x192", "attention 8x12x197x64", "layer_norm 16384x1024":
        step = next(workload for workload in WORKLOADS if workload.name == name).build("imbrex", torch.float32)
        step()

        try:
            times = take_turns({str(count): partial(_on_threads, count, step) for count in counts}, effort)
        finally:
            torch.set_num_threads(most)
        speedups[name] = {count: ratio(times["1"], times[str(count)]) for count in counts}
    return speedups


def run(args: argparse.Namespace) -> int:
    workloads, effort = _chosen(args), QUICK if args.quick else FULL
    if args.plot and args.plot.suffix.lower() not in _CHART_FORMATS:
        raise UsageError(f"{args.plot} must end in one of {', '.join(_CHART_FORMATS)}")
    for path in filter(None, (args.json, args.plot)):
        files.check_writable(path)
    # A missing package is reported now, and not after the minutes of timing.
    chart = importlib.import_module("imbrex._command.bench.chart") if args.plot else None
    for package, needed_by in ("transformers", ""), ("peft", "lora"):
        if any(workload.is_model and needed_by in workload.name for workload in workloads):
            importlib.import_module(package)

    probes = {
        "fp32_gflops": arithmetic_probe(False),
        "int16_gflops": arithmetic_probe(True),
        "memory_gb_per_second": memory_probe(),
    }
    times = take_turns({name: probe.step for name, probe in probes.items()}, effort)
    ceilings = {name: probe.amount / median(times[name]) / 1e9 for name, probe in probes.items()}
    title = f"target {target()}, threads: {torch.get_num_threads()}, PyTorch {torch.__version__}"
    fp32, int16, memory = (f"{rate:.0f}" if rate else "no" for rate in ceilings.values())
    print(f"{title}\nceilings: {fp32} GFLOP/s in fp32, {int16} GFLOP/s in int16, {memory} GB/s\n")
    print(f"{'ms, forward and backward':37}{''.join(f'{name:>15}' for name in _COLUMNS)}  ceiling speed-up over fp32")

    results: list[Result] = []
    for workload in workloads:
        ceiling = probes["fp32_gflops" if workload.flops else "memory_gb_per_second"]
        for result in measure(workload, ceiling, effort, compiles=not args.quick):
            results.append(result)
            print(_row(result), flush=True)
        empty_cache()
    scaling = {} if args.only else _scaling(effort)
    if scaling:
        print("\nspeed-up over one thread")
    for name, speedups in scaling.items():
        print(f"{name:32}" + "  ".join(f"{count}: {speedup:.2f}x" for count, speedup in speedups.items()))

    if args.json:
        machine = {"target": target(), "threads": torch.get_num_threads(), "torch": torch.__version__}
        files.write_json(
            args.json, machine | {"ceilings": ceilings, "results": list(map(asdict, results)), "scaling": scaling}
        )
    if chart:
        with files.writing(args.plot):
            chart.draw(args.plot, title, ceilings, results)
    return 0
