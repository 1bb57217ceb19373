"""Draws a roofline beside every speed-up, or the training jobs alone."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from imbrex._cli.bench.measure import Result

_COLOURS = {
    "stock": "#8c8c8c",
    "fp32": "#b5482a",
    "high": "#1f6f8b",
    "bf16": "#d9a441",
    "fp16": "#6a994e",
    "int8": "#6b4c9a",
    "8-bit": "#9b7fc7",
    "4-bit": "#c96fa8",
}


def _roofline(axes: Any, ceilings: dict[str, float], results: list[Result]) -> None:
    intensities = [2 ** (step / 8) for step in range(81)]
    for unit, kind in ("fp32", "fp32"), ("int16", "high"), ("int8", "int8"), ("fp16", "fp16"):
        if peak := ceilings.get(f"{unit}_gflops"):
            roof = [min(peak, ceilings["memory_gb_per_second"] * intensity) for intensity in intensities]
            axes.plot(intensities, roof, color=_COLOURS[kind], linewidth=1, label=f"{unit} ceiling")
    labels: set[str] = set()
    for result in results:
        if not (result.flops and result.bytes and result.type in ("fp32", "high", "int8")):
            continue
        intensity = result.flops / result.bytes
        for name in {"stock", "imbrex"} & set(result.seconds):
            kind, rate = "stock" if name == "stock" else result.type, result.flops / result.seconds[name] / 1e9
            label = kind if name == "stock" else f"imbrex, {kind}"
            axes.scatter(intensity, rate, color=_COLOURS[kind], label=None if label in labels else label, zorder=3)
            labels.add(label)
            if name == "stock":
                axes.annotate(
                    result.workload.partition(" ")[0],
                    (intensity, rate),
                    (0, -14),
                    textcoords="offset points",
                    ha="center",
                    size=7,
                )
    axes.set(xscale="log", xlabel="FLOP per byte", ylabel="GFLOP/s", title="Roofline", ylim=(0, None))
    axes.legend(frameon=False, fontsize=8, loc="lower right")


def _speedups(axes: Any, results: list[Result]) -> None:
    names = [f"{result.workload}, {result.type}" for result in results]
    bars = axes.barh(names, [result.speedup for result in results], color=[_COLOURS[result.type] for result in results])
    axes.bar_label(bars, fmt="%.2fx", padding=2, size=8)
    axes.axvline(1, color=_COLOURS["stock"], linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.tick_params(axis="y", labelsize=8)
    axes.set(title="Speed-up over stock PyTorch")


def draw(path: Path, title: str, ceilings: dict[str, float], results: list[Result]) -> None:
    figure = Figure(figsize=(11, max(4.2, len(results) / 5)), layout="constrained")
    left, right = figure.subplots(1, 2)
    _roofline(left, ceilings, results)
    _speedups(right, results)
    for axes in left, right:
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, size=10)
    figure.savefig(path, dpi=110, format=path.suffix[1:].lower())


def draw_jobs(path: Path, title: str, modes: list[str], speedups: dict[str, list[float]]) -> None:
    """Draws the training jobs, with a bar for each mode."""
    figure = Figure(figsize=(9, 1.3 + 0.62 * len(speedups)), layout="constrained")
    axes: Any = figure.subplots()
    height = 0.8 / len(modes)
    for number, (mode, colour) in enumerate(zip(modes, ("#e3b5a4", _COLOURS["fp32"], _COLOURS["int8"]), strict=False)):
        places = [row + (number - (len(modes) - 1) / 2) * height for row in range(len(speedups))]
        bars = axes.barh(places, [values[number] for values in speedups.values()], height, color=colour, label=mode)
        axes.bar_label(bars, fmt="%.1fx", padding=2, size=8)
    axes.axvline(1, color=_COLOURS["stock"], linewidth=1)
    axes.set_yticks(range(len(speedups)), list(speedups))
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed of a training step, against stock PyTorch at its fastest")
    figure.legend(loc="outside lower center", ncols=len(modes), frameon=False)
    figure.suptitle(title, size=9)
    figure.savefig(path, dpi=110)
