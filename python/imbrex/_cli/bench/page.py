"""Writes the results as a page of Markdown, with a chart of the training jobs beside it."""

from pathlib import Path
from urllib.parse import quote

from imbrex._cli.bench import chart
from imbrex._cli.bench.decoding import DECODING_OPERATORS
from imbrex._cli.bench.inference_jobs import INFERENCE_JOBS
from imbrex._cli.bench.jobs import ALL_OPTIONS, JOBS
from imbrex._cli.bench.measure import Result
from imbrex._cli.bench.workloads import Workload

RIVALS = {"stock": "eager", "stock-compile": "Inductor", "stock-autocast": "bf16 autocast"}
RIVALS |= {"bitsandbytes-autocast": "bitsandbytes, bf16 autocast", "stock-bf16": "eager in bf16"}
MODES = {
    ("fp32", "imbrex"): "optimize(model)",
    ("fp32", ALL_OPTIONS): "+ skip_padding, fuse_loss",
    ("int8", ALL_OPTIONS): '+ precision="int8"',
}
_ABOUT_TRAINING = """\
The models have real shapes and random weights. Each column adds its options to the one before, where they apply."""
_ABOUT_OPERATORS = """\
Each time is of both passes. A matmul's sizes are M x N x K, attention's are batch x heads x length x head size, and
the rest are rows x columns. A narrow format can exceed the ceiling, which is that of fp32 or of main memory."""
_ABOUT_INFERENCE = """\
Each cell has imbrex's rate, and its speed against the faster of stock in fp32 and stock in bf16. The fp32 column is
against fp32 alone. The 4-bit column is `quantize(model, bits=4)` with `precision="int8"`."""
_ABOUT_DECODING = """\
These have no backward pass, and read their weights or their KV cache from main memory, whose speed is the ceiling.
Attention has one query."""


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)] + [""] if rows else []


def _rival(result: Result) -> str:
    return f"{RIVALS.get(result.rival, result.rival)}, {result.rival_seconds * 1e3:,.{1 if result.bytes else 0}f} ms"


def _operator_table(results: list[Result]) -> list[str]:
    rows = [[r.workload, r.type, _rival(r), f"{r.speedup:.2f}x", f"{r.share:.0%}"] for r in results]
    return _table(["Operator and sizes", "Precision", "Fastest rival", "Speed", "Share of the ceiling"], rows)


def _inference_table(jobs: list[Workload], found: dict[tuple[str, str], Result]) -> list[str]:
    kinds, rows = list(dict.fromkeys(kind for job in jobs for kind in job.types)), []
    for job in jobs:
        (count, unit), results = job.output, [found.get((job.name, kind)) for kind in kinds]
        cells = [f"{count / r.seconds['imbrex']:,.0f} ({r.speedup:.2f}x)" if r else "" for r in results]
        rows.append([job.description, f"{count / found[job.name, 'fp32'].rival_seconds:,.0f} {unit}/s", *cells])
    return _table(["Job", "Stock in fp32", *kinds], rows)


def write(path: Path, title: str, ceilings: str, results: list[Result]) -> None:
    found = {(result.workload, result.type): result for result in results}
    jobs = {job.description: job.name for job in JOBS if job.description and (job.name, "fp32") in found}
    modes = {mode: label for mode, label in MODES.items() if all((name, mode[0]) in found for name in jobs.values())}
    speedups = {job: [found[name, kind].speedups[who] for kind, who in modes] for job, name in jobs.items()}
    lines = ["# Results", "", f"These figures were measured on {title}. Its ceilings were {ceilings}.", ""]
    if jobs:
        chart.draw_jobs(picture := path.with_suffix(".png"), title, list(modes.values()), speedups)
        lines += ["## Training steps", "", f"![The speed of each job]({quote(picture.name)})", ""]
        lines += [_ABOUT_TRAINING, ""]
        rows = [[job, _rival(found[name, "fp32"]), *(f"{x:.2f}x" for x in speedups[job])] for job, name in jobs.items()]
        lines += _table(["Job", "Fastest rival", *(f"`{label}`" for label in modes.values())], rows)
    if inference := [job for job in INFERENCE_JOBS if (job.name, "fp32") in found]:
        lines += ["## Generation and encoding", "", _ABOUT_INFERENCE, "", *_inference_table(inference, found)]
    of_inference = {workload.name for workload in (*DECODING_OPERATORS, *inference)}
    if operators := [result for result in results if result.bytes and result.workload not in of_inference]:
        lines += ["## Operators", "", _ABOUT_OPERATORS, "", *_operator_table(operators)]
    if decoding := [result for result in results if any(result.workload == w.name for w in DECODING_OPERATORS)]:
        lines += ["## Operators of a decoding step", "", _ABOUT_DECODING, "", *_operator_table(decoding)]
    path.write_text("\n".join(lines), "utf-8")
