"""Times a whole training step of a ViT on this machine's cores, and models how it would scale to more.

    python bench/scaling.py [--model tiny] [--threads 2 16 64] [--precision int8]

For the model, the step runs on one core. imbrex plans each parallel region for the modelled threads, runs their shares
one after another, and counts only the longest. Everything else counts in full, as serial: Python, autograd, the
optimiser's bookkeeping, stock's operators, and imbrex's own work between regions.

Those figures are estimates. No thread helps another and stock's operators get no threads, which lengthens the step. No
thread competes for memory or waits to be woken, which shortens it. Run it on an idle machine, since any
interruption counts as a long share.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import imbrex
import torch
import transformers
from imbrex._runtime.native import native
from tables import print_table

WIDTHS = {"tiny": 192, "small": 384, "base": 768}


class Seconds(NamedTuple):
    modelled: float  # The step would take so long if each region took as long as its longest share.
    work: float  # It took so long as it ran, with every share.
    outside: float  # So much of either is outside imbrex's native calls.


def training_step(width: int, images: int, precision: str) -> Callable[[], None]:
    config = transformers.ViTConfig(
        hidden_size=width, num_attention_heads=width // 64, intermediate_size=4 * width, num_labels=1000
    )
    model = imbrex.optimize(transformers.ViTForImageClassification(config).train(), compile=True, precision=precision)
    optimizer = imbrex.optim.AdamW(model.parameters(), lr=1e-5)
    pixels, labels = torch.randn(images, 3, 224, 224), torch.randint(1000, (images,))

    def step() -> None:
        optimizer.zero_grad()
        model(pixels, labels=labels).loss.backward()
        optimizer.step()

    return step


def measure_step(step: Callable[[], None], threads: int) -> float:
    torch.set_num_threads(threads)
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def model_step(step: Callable[[], None], threads: int) -> Seconds:
    native.model_threads(threads)
    start = time.perf_counter()
    step()
    work = time.perf_counter() - start
    in_native_calls, beside_longer_shares = native.modelled_times()
    return Seconds(modelled=work - beside_longer_shares, work=work, outside=work - in_native_calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=WIDTHS, default="base", help="the size of the ViT")
    parser.add_argument("--images", type=int, default=8, help="the batch size")
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 8, 16, 32, 64])
    parser.add_argument("--precision", default="highest")
    parser.add_argument("--rounds", type=int, default=3, help="each line shows the fastest of this many steps")
    args = parser.parse_args()
    cores = torch.get_num_threads()
    step = training_step(WIDTHS[args.model], args.images, args.precision)
    for _ in range(2):
        step()

    rows = []
    real_counts = [1, *(count for count in args.threads if count <= cores)]
    rounds = [[measure_step(step, count) for count in real_counts] for _ in range(args.rounds)]
    for threads, times in zip(real_counts, zip(*rounds, strict=True), strict=True):
        speedup = min(each[0] for each in rounds) / min(times)
        rows.append([str(threads), "Measured", f"{min(times) * 1e3:,.0f}", f"{speedup:.1f}x", ""])

    torch.set_num_threads(1)
    alone, *others = (min(model_step(step, count) for _ in range(args.rounds)) for count in (1, *args.threads))
    for threads, (modelled, _, outside) in zip(args.threads, others, strict=True):
        figures = f"{modelled * 1e3:,.0f}", f"{alone.work / modelled:.1f}x", f"{outside / modelled:.0%}"
        rows.append([str(threads), "**Modelled**", *figures])
    print_table(["Threads", "Basis", "A step, ms", "Speed-up", "Share of Python and stock"], rows)


if __name__ == "__main__":
    main()
