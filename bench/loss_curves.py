"""Trains the same LoRA adapters on the same batches in each precision, and says how closely the losses follow fp32's.

python bench/loss_curves.py --chart loss.png
"""

import argparse
from pathlib import Path

import imbrex
import peft
import torch
import transformers
from convergence import HELD_OUT, sequences
from matplotlib.figure import Figure
from sft import MODEL
from tables import print_table
from torch import Tensor

EXACT = "Stock in fp32"
RUNS = {  # Each has the options of `optimize`, or None for stock, and says whether autocast is on.
    EXACT: (None, False),
    "imbrex in int8": ({"precision": "int8"}, False),
    "Stock under bf16 autocast": (None, True),
    "imbrex under bf16 autocast": ({}, True),
}
COLOURS = "#222222", "#6b4c9a", "#8c8c8c", "#b5482a"
SMOOTHING = 10  # A point of the chart is the mean of so many steps.


def train(name: str, model_name: str, batches: Tensor, held_out: Tensor) -> tuple[Tensor, float]:
    """Returns each step's loss, and the held-out loss that stock then finds in fp32."""
    options, autocasts = RUNS[name]
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32, use_cache=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    if options is not None:
        imbrex.optimize(model, **options)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-4), []
    for ids in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    imbrex.restore(model.eval())
    with torch.no_grad():
        held_out_losses = torch.stack([model(ids, labels=ids).loss for ids in held_out.split(4)])
    return torch.tensor(losses), held_out_losses.mean().item()


def draw(path: Path, curves: dict[str, Tensor]) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    steps = range(SMOOTHING, len(curves[EXACT]) + 1)
    for (name, losses), colour in zip(curves.items(), COLOURS, strict=True):
        style = {"color": colour, "linewidth": 2.5 if name == EXACT else 1.2}
        left.plot(steps, losses.unfold(0, SMOOTHING, 1).mean(1), label=name, **style)
        if name != EXACT:
            right.plot(steps, (losses - curves[EXACT]).abs().unfold(0, SMOOTHING, 1).mean(1), **style)
    left.set(xlabel="Step", title=f"Training loss, mean of {SMOOTHING} steps")
    right.set(xlabel="Step", title="Distance from fp32", ylim=(0, None))
    left.legend(frameon=False)
    for axes in left, right:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path, help="by default, Python's own reference manual")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--chart", type=Path, help="draw the curves into this file")
    args = parser.parse_args()
    if args.steps < SMOOTHING:
        parser.error(f"--steps must be at least {SMOOTHING}")
    ids = sequences(args.model, args.text)
    rows = torch.randint(HELD_OUT, len(ids), (args.steps, 2), generator=torch.Generator().manual_seed(0))
    results = {name: train(name, args.model, ids[rows], ids[:HELD_OUT]) for name in RUNS}
    curves = {name: losses for name, (losses, _) in results.items()}
    table = [
        [name, f"{(losses - curves[EXACT]).abs().mean():.4f}", f"{held_out:.4f}"]
        for name, (losses, held_out) in results.items()
    ]
    print_table(["Run", "Mean distance of a step's loss from fp32's", "Held-out loss"], table)
    if args.chart:
        draw(args.chart, curves)


if __name__ == "__main__":
    main()
