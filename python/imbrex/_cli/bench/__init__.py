"""Implements `imbrex bench`, which times operators and models beside stock PyTorch."""

import argparse
import importlib
import os
import platform
from dataclasses import asdict
from functools import partial
from itertools import groupby

import torch

from imbrex._cli import files
from imbrex._cli.bench import cpu, gpu, modelled
from imbrex._cli.bench.decoding import DECODING_OPERATORS
from imbrex._cli.bench.inference_jobs import INFERENCE_JOBS
from imbrex._cli.bench.jobs import ALL_OPTIONS, JOBS
from imbrex._cli.bench.measure import Result, measure
from imbrex._cli.bench.timing import Effort, Probe, Step, arithmetic_probe, memory_probe, ratio, take_turns
from imbrex._cli.bench.workloads import OPERATORS, Workload
from imbrex._cli.errors import UsageError
from imbrex._runtime import measured
from imbrex._runtime.gpu.self_test import architecture
from imbrex._runtime.pool import empty_cache
from imbrex._runtime.target import host_traits, name_of, target

WORKLOADS = [*OPERATORS, *JOBS, *DECODING_OPERATORS, *INFERENCE_JOBS]
QUICK, FULL = Effort(5, 0.05, 2.5), Effort(5, 0.05, 45)
_COLUMNS = "stock", "stock-compile", "imbrex", ALL_OPTIONS
_LEGEND = f"""\
{ALL_OPTIONS} has compile, skip_padding and fuse_loss, and stock-compile is Inductor. The speed-up is over a row's
fastest rival. "vs first" is over that of the workload's first row, which is in fp32."""
_UNITS = {f"{unit}_gflops": f"GFLOP/s in {unit}" for unit in ("fp32", "int16", "int8", "fp16")} | {
    "memory_gb_per_second": "GB/s"
}
_CHART_FORMATS = ".png", ".svg", ".pdf"


def _chosen(args: argparse.Namespace, known: list[Workload]) -> list[Workload]:
    if not args.only:
        return [workload for workload in known if workload.quick or not args.quick]
    for text in args.only:
        if not any(text in workload.name for workload in known):
            raise UsageError(f"no workload's name holds {text!r}. They are: {'; '.join(w.name for w in known)}")
    return [workload for workload in known if any(text in workload.name for text in args.only)]


def _gpu(name: str) -> torch.device | None:
    if name == "cpu":
        if host_traits().has_device_memory:
            raise UsageError(f"{target()} is a simulator, which says nothing of speed")
        return None
    if not torch.cuda.is_available():
        raise UsageError("--device cuda needs a GPU, but PyTorch finds none")
    device = torch.device("cuda", torch.cuda.current_device())
    if isinstance(reason := architecture(device), str):
        raise UsageError(reason)
    return device


def _header(is_inference: bool) -> str:
    title = "ms, inference" if is_inference else "ms, forward and backward"
    columns = "".join(f"{name:>15}" for name in _COLUMNS)
    return f"{title:39}{columns}  ceiling speed-up  vs first  {'rate' if is_inference else 'other rivals'}"


def _row(workload: Workload, result: Result) -> str:
    times = "".join(
        f"{result.seconds[name] * 1e3:15.2f}" if name in result.seconds else f"{'':15}" for name in _COLUMNS
    )
    others = "".join(
        f"  {name} {seconds * 1e3:.2f}" for name, seconds in result.seconds.items() if name not in _COLUMNS
    )
    if workload.is_inference:
        count, unit = workload.output if workload.is_model else (result.bytes / 1e9, "GB")
        others = f"  {count / result.seconds['imbrex']:,.1f} {unit}/s"
    ratios = f"{result.share:9.0%}{result.speedup:8.2f}x{result.over_fp32:9.2f}x"
    return f"{result.workload:33}{result.type:6}{times}{ratios}{others}"


def _ceilings(probes: dict[str, Probe], effort: Effort) -> dict[str, float]:
    """Returns the best rate that each probe reached, since a busy machine only ever lowers it."""
    times = take_turns({name: probe.step for name, probe in probes.items()}, effort)
    return {name: probe.amount / min(times[name]) / 1e9 for name, probe in probes.items()}


def _rates(ceilings: dict[str, float]) -> str:
    return ", ".join(f"{rate:.0f} {_UNITS[name]}" for name, rate in ceilings.items() if rate)


def _on_threads(count: int, step: Step) -> None:
    torch.set_num_threads(count)
    step()


def _scaling(effort: Effort) -> dict[str, dict[int, float]]:
    """Measures the speed-up over one thread, on the same work."""
    most = torch.get_num_threads()
    counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
    speedups = {}
    for name in "linear 3152x768x192", "attention 8x12x197x64", "layer_norm 16384x1024":
        step = next(workload for workload in WORKLOADS if workload.name == name).build("imbrex", "fp32")
        step()

        try:
            times = take_turns({str(count): partial(_on_threads, count, step) for count in counts}, effort)
        finally:
            torch.set_num_threads(most)
        speedups[name] = {count: ratio(times["1"], times[str(count)]) for count in counts}
    return speedups


def run(args: argparse.Namespace) -> int:
    device = _gpu(args.device)
    if host_traits().is_modelled and not device:
        return modelled.run(args)
    workloads, effort = _chosen(args, gpu.WORKLOADS if device else WORKLOADS), QUICK if args.quick else FULL
    if args.plot and args.plot.suffix.lower() not in _CHART_FORMATS:
        raise UsageError(f"{args.plot} must end in one of {', '.join(_CHART_FORMATS)}")
    if args.markdown and args.markdown.suffix.lower() == ".png":
        raise UsageError(f"{args.markdown} would be its own chart. Name a .md file")
    for path in filter(None, (args.json, args.plot, args.markdown)):
        files.check_writable(path)
    # A missing package is reported now, and not after the minutes of timing.
    chart = importlib.import_module("imbrex._cli.bench.chart") if args.plot else None
    page = importlib.import_module("imbrex._cli.bench.page") if args.markdown else None
    for package, needed_by in ("transformers", ""), ("peft", "lora"), ("bitsandbytes", "4 bits"):
        if any(workload.is_model and needed_by in workload.name for workload in workloads):
            importlib.import_module(package)

    if device:
        os.environ["IMBREX_FORCE"] = "1"  # Otherwise AdamW would be left to stock until it has been measured.
        workloads, probes = [gpu.placed(workload, device) for workload in workloads], gpu.probes(device)
    else:
        units = {"fp32": "highest", "int16": "high", "int8": "int8"}
        probes = {f"{unit}_gflops": arithmetic_probe(precision) for unit, precision in units.items()}
        probes["memory_gb_per_second"] = memory_probe()
    arithmetic, *_, memory = probes.values()
    ceilings = _ceilings(probes, effort)
    machine = {
        "target": name_of(device) if device else target(),
        "cpu": args.cpu_name or torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
    title = "{cpu}, target {target}, {threads} threads, PyTorch {torch}".format_map(machine)
    print(f"{title}\nceilings: {_rates(ceilings)}\n\n{_LEGEND}")

    results: list[Result] = []
    for is_inference, section in groupby(workloads, key=lambda workload: workload.is_inference):
        print(f"\n{_header(is_inference)}")
        for workload in section:
            for result in measure(workload, arithmetic if workload.flops else memory, effort, compiles=not args.quick):
                results.append(result)
                print(_row(workload, result), flush=True)
            empty_cache()
    ceilings = {name: max(rate, ceilings[name]) for name, rate in _ceilings(probes, effort).items()}
    scaling = {} if args.only or device else _scaling(effort)
    if scaling:
        print("\nspeed-up over one thread")
    for name, speedups in scaling.items():
        print(f"{name:32}" + "  ".join(f"{count}: {speedup:.2f}x" for count, speedup in speedups.items()))

    if args.json:
        files.write_json(
            args.json, machine | {"ceilings": ceilings, "results": list(map(asdict, results)), "scaling": scaling}
        )
    if chart:
        with files.writing(args.plot):
            chart.draw(args.plot, title, ceilings, results)
    if page:
        with files.writing(args.markdown):
            page.write(args.markdown, title, _rates(ceilings), results)
    if device:
        with files.writing(measured.path()):
            gpu.record(device, results)
    elif not device and cpu.has_verdicts(results):
        with files.writing(measured.path()):
            print("", *cpu.record(results), sep="\n")
    return 0
