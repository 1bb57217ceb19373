"""Writes the results as a page of Markdown, with a chart of the training jobs beside it."""

from pathlib import Path
from urllib.parse import quote

from imbrex._cli.bench import chart
from imbrex._cli.bench.jobs import ALL_OPTIONS, JOBS
from imbrex._cli.bench.measure import Result

RIVALS = {"stock": "eager", "stock-compile": "Inductor", "stock-autocast": "bf16 autocast"}
RIVALS |= {"bitsandbytes-autocast": "bitsandbytes, bf16 autocast"}
MODES = {
    ("fp32", "imbrex"): "optimize(model)",
    ("fp32", ALL_OPTIONS): "+ skip_padding, fuse_loss",
    ("int8", ALL_OPTIONS): '+ precision="int8"',
}
_ABOUT_OPERATORS = """\
Each time is of both passes. A product's sizes are M x N x K, attention's are batch x heads x length x head size, and
the rest are rows x columns.

The ceiling is that of fp32 arithmetic, or of main memory. So a narrower format can exceed it, and so can a tensor that
fits the caches."""


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)] + [""] if rows else []


def _rival(result: Result) -> str:
    return f"{RIVALS.get(result.rival, result.rival)}, {result.rival_seconds * 1e3:,.{1 if result.bytes else 0}f} ms"


def write(path: Path, title: str, ceilings: str, results: list[Result]) -> None:
    found = {(result.workload, result.type): result for result in results}
    jobs = {job.description: job.name for job in JOBS if job.description and (job.name, "fp32") in found}
    modes = {mode: label for mode, label in MODES.items() if all((name, mode[0]) in found for name in jobs.values())}
    speedups = {job: [found[name, kind].speedups[who] for kind, who in modes] for job, name in jobs.items()}
    lines = ["# Results", "", f"`imbrex bench --markdown` wrote this page, on {title}. Its ceilings were {ceilings}."]
    lines += ["Each speed is against the fastest rival. [Performance](performance.md) has the method.", ""]
    if jobs:
        chart.draw_jobs(picture := path.with_suffix(".png"), title, list(modes.values()), speedups)
        lines += ["## Training steps", "", f"![The speed of each job]({quote(picture.name)})", ""]
        lines += ["Each column adds its options to the one before, where they apply to the job.", ""]
        rows = [[job, _rival(found[name, "fp32"]), *(f"{x:.2f}x" for x in speedups[job])] for job, name in jobs.items()]
        lines += _table(["Job", "Fastest rival", *(f"`{label}`" for label in modes.values())], rows)
    if operators := [result for result in results if result.bytes]:
        lines += ["## Operators", "", _ABOUT_OPERATORS, ""]
        rows = [[r.workload, r.type, _rival(r), f"{r.speedup:.2f}x", f"{r.share:.0%}"] for r in operators]
        lines += _table(["Operator and sizes", "Precision", "Fastest rival", "Speed", "Share of the ceiling"], rows)
    path.write_text("\n".join(lines))
