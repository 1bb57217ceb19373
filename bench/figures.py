"""Runs the benchmarks of the manual one after another, and writes their page and charts. It needs an idle machine.

make figures CPU_NAME="AMD EPYC (Zen 5)"
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference/results.md"
WORKLOADS = "padded", "4 bits", "gpt2", "12 layers", "linear 2048", "attention-causal", "layer_norm 16384"


class Section(NamedTuple):
    heading: str
    about: str
    arguments: str  # They are those of Python, and the program prints a table.
    chart: str = ""


SECTIONS = [
    Section(
        "Fine-tuning with TRL",
        "This is the unedited `trl sft` command at its defaults, with LoRA on SmolLM2-135M-Instruct. imbrex runs it "
        "with `--precision int8 --skip-padding`. A step has all of the trainer's work. The first two, in which imbrex "
        "traces the model, are left out.",
        "bench/unedited.py sft stock:bf16 stock:fp32 imbrex:bf16 --steps 7",
    ),
    Section(
        "Training embeddings",
        "The same for sentence-transformers' trainer, on all-MiniLM-L6-v2 with 32 pairs in a batch.",
        "bench/unedited.py sentences stock:bf16 stock:fp32 imbrex:fp32 --steps 10",
    ),
    Section(
        "Generation",
        "These are tokens a second of greedy `generate` on SmolLM2-135M-Instruct. Decoding includes a prompt of 8 "
        'tokens. "8 bits" is `precision="int8"` beside Q8_0, and "4 bits" adds `quantize` beside Q4_0.',
        "bench/inference.py generation",
    ),
    Section("Encoding", "These are sentences a second on all-MiniLM-L6-v2.", "bench/inference.py encoding"),
    Section(
        "Loss curves",
        "Each run takes 100 steps of LoRA on SmolLM2-135M-Instruct, with the same batches of 256 tokens.",
        "bench/loss_curves.py --chart docs/reference/loss.png",
        "![The training loss in int8 and under autocast, beside fp32](loss.png)",
    ),
    Section(
        "Scaling",
        "This is a training step of ViT-base on 8 images. The model counts Python, autograd and stock's operators as "
        "serial, and leaves out barriers and contention for memory.",
        "bench/scaling.py",
    ),
]


def output_of(*command: str) -> str:
    print(shlex.join(command), file=sys.stderr, flush=True)
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def wrapped(text: str) -> str:
    return textwrap.fill(text, width=120, break_on_hyphens=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu-name", default="", help="for a virtual machine, which hides the CPU's model")
    cpu_name = parser.parse_args().cpu_name
    commit = output_of("git", "describe", "--always", "--dirty")
    bench = "imbrex", "bench", "--only", *WORKLOADS

    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, PAGE.name)
        output_of(sys.executable, "-m", *bench, "--markdown", str(draft), "--cpu-name", cpu_name)
        title, machine, *tables = draft.read_text("utf-8").strip().split("\n\n")
        chart = draft.with_suffix(".png").read_bytes()
    origin = (
        f"`make figures` took them all at commit {commit}, by [this method](benchmarks.md#method). "
        f"The first two tables are from `{shlex.join(bench)}`."
    )
    parts = [title, wrapped(f"{machine} {origin}"), *tables]
    for section in SECTIONS:
        table = output_of(sys.executable, *section.arguments.split())
        command = f"```sh\npython {section.arguments}\n```"
        parts += filter(None, [f"## {section.heading}", wrapped(section.about), section.chart, table, command])
    PAGE.with_suffix(".png").write_bytes(chart)
    PAGE.write_text("\n\n".join(parts) + "\n", "utf-8")


if __name__ == "__main__":
    main()
