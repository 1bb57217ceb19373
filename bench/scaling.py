"""Models how a whole training step of a ViT would scale to more cores than this machine has.

    python bench/scaling.py [--model tiny] [--threads 2 16 64] [--precision int8]

The step runs on one core. imbrex plans each parallel region for the modelled threads, runs their shares one after
another, and counts only the longest. Everything else counts in full, as serial: Python, autograd, the optimiser's
bookkeeping, stock's operators, and imbrex's own work between regions.

The figures are estimates. No thread helps another and stock's operators get no threads, which lengthens the step. No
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

WIDTHS = {"tiny": 192, "small": 384, "base": 768}


class Seconds(NamedTuple):
    modelled: float  # the step, if each region took as long as its longest share
    work: float  # the step as it ran, with every share
    outside: float  # the part of either that is outside imbrex's native calls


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


def time_step(step: Callable[[], None], threads: int) -> Seconds:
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
    torch.set_num_threads(1)
    step = training_step(WIDTHS[args.model], args.images, args.precision)
    for _ in range(2):
        step()

    def fastest(threads: int) -> Seconds:
        return min(time_step(step, threads) for _ in range(args.rounds))

    alone = fastest(1).work
    print(f"A step takes {alone * 1e3:.0f} ms on one thread. The lines below are modelled, and not measured.")
    print("Python, autograd and stock's operators count as serial.")
    print(f"{'threads':>7} {'step, ms':>9} {'speed-up':>9} {'Python and stock':>17} {'total work':>11}")
    for threads in args.threads:
        modelled, work, outside = fastest(threads)
        print(f"{threads:7} {modelled * 1e3:9.1f} {alone / modelled:8.1f}x", end=" ")
        print(f"{outside / modelled:17.0%} {work / alone:10.2f}x")


if __name__ == "__main__":
    main()
