"""Does int8 train as well as fp32? Runs the same job in both, with the same seeds, and prints the results side by side.

    python bench/convergence.py text [--model NAME] [--text FILE]
    python bench/convergence.py images /usr/share/datasets/fashion-mnist

On a CPU with no int8 instructions it is slow, but rounds in the same way.
"""

import argparse
import json
import os
import pydoc_data.topics
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import imbrex
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

LENGTH, HELD_OUT = 128, 32  # tokens in a sequence, and sequences


def read_tokens(model: str, file: Path | None) -> Tensor:
    text = file.read_text("utf-8-sig") if file else " ".join("".join(pydoc_data.topics.topics.values()).split())
    return torch.tensor(transformers.AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids)


def sequences(model: str, file: Path | None) -> Tensor:
    ids = read_tokens(model, file)
    if len(ids) < 2 * HELD_OUT * LENGTH:
        sys.exit(f"The text has {len(ids):,} tokens, and needs {2 * HELD_OUT * LENGTH:,}")
    return ids.unfold(0, LENGTH, LENGTH)


@torch.no_grad()
def loss_of(model: Any, ids: Tensor, precision: str, scored: int = LENGTH) -> float:
    """Over the first `scored` tokens of each sequence."""
    with imbrex.precision(precision):
        losses = [F.cross_entropy(model(row[None]).logits[0, : scored - 1], row[1:scored]) for row in ids]
    return torch.stack(losses).mean().item()


def fine_tuned(args: argparse.Namespace, training: Tensor, precision: str, seed: int) -> Any:
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_cache=False)
    imbrex.optimize(model.train(), fuse_loss=True)
    optimizer = imbrex.optim.AdamW(model.parameters(), lr=5e-5)
    for rows in torch.randint(len(training), (args.steps, args.batch)):
        with imbrex.precision(precision):
            loss = model(training[rows], labels=training[rows]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def text(args: argparse.Namespace) -> None:
    """Also looks for a leak from the future: a model that had learned from one would do worse with another future."""
    ids = sequences(args.model, args.text)
    held_out, training, half = ids[:HELD_OUT], ids[HELD_OUT:], LENGTH // 2
    other_future = torch.cat([held_out[:, :half], held_out[:, half:].roll(HELD_OUT // 2, 0)], 1)
    losses = []
    for seed in range(args.seeds):
        exact = loss_of(fine_tuned(args, training, "highest", seed), held_out, "highest")
        model = fine_tuned(args, training, "int8", seed)
        rounded = loss_of(model, held_out, "highest")
        print(
            f"seed {seed}: held-out loss {exact:.4f} after fp32, {rounded:.4f} after int8 ({rounded / exact - 1:+.2%})"
        )
        own, other = (loss_of(model, some, "int8", half) for some in (held_out, other_future))
        print(
            f"  first halves in int8: {own:.4f} before their own second halves, {other:.4f} before others", flush=True
        )
        losses.append((exact, rounded))
    exact, rounded = map(statistics.mean, zip(*losses, strict=True))
    print(f"mean: {exact:.4f} after fp32, {rounded:.4f} after int8 ({rounded / exact - 1:+.2%})")


def accuracy(folder: Path, precision: str, seed: int) -> float:
    with tempfile.NamedTemporaryFile(suffix=".json") as report:
        options = ["--data", str(folder), "--epochs", "1", "--precision", precision, "--seed", str(seed)]
        command = [sys.executable, "-m", "imbrex", "train", *options, "--json", report.name]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return float(json.loads(Path(report.name).read_text())["test_accuracy"])


def images(args: argparse.Namespace) -> None:
    for seed in range(args.seeds):
        exact, rounded = (accuracy(args.folder, precision, seed) for precision in ("highest", "int8"))
        print(f"seed {seed}: test accuracy {exact:.2%} after fp32, {rounded:.2%} after int8", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    jobs = parser.add_subparsers(required=True)
    of_text = jobs.add_parser("text", help="fine-tune a causal language model")
    of_text.add_argument("--model", default="distilbert/distilgpt2")
    of_text.add_argument("--text", type=Path, help="by default, Python's own reference manual")
    of_text.add_argument("--steps", type=int, default=300)
    of_text.add_argument("--batch", type=int, default=2)
    of_text.set_defaults(job=text)
    of_images = jobs.add_parser("images", help="one epoch of `imbrex train`")
    of_images.add_argument("folder", type=Path)
    of_images.set_defaults(job=images)
    args = parser.parse_args()
    os.environ["IMBREX_FORCE"] = "1"
    args.job(args)


if __name__ == "__main__":
    main()
