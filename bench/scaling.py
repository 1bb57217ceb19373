"""Models how the kernels of a ViT-base step would scale to more cores than this machine has.

    python bench/scaling.py [--threads 32] [--precision int8]

The schedules plan for that many threads, whose shares then run one after another and are timed. The work is their sum.
The critical path is the longest share of each parallel region, plus all that is serial. No thread helps another, which
lengthens the path, and none competes for memory or waits to be woken, which shortens it.
"""

import argparse
from collections.abc import Callable

import imbrex
import torch
import transformers
from imbrex._runtime.native import native


def training_step(precision: str) -> Callable[[], None]:
    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
    imbrex.optimize(model.train(), compile=True, precision=precision)
    optimizer = imbrex.optim.AdamW(model.parameters(), lr=1e-5)
    images, labels = torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))

    def step() -> None:
        optimizer.zero_grad()
        model(images, labels=labels).loss.backward()
        optimizer.step()

    return step


def work_and_path(step: Callable[[], None], threads: int) -> tuple[float, float]:
    native.model_threads(threads)
    step()
    work, hidden = native.modelled_times()
    return work, work - hidden


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=32)
    parser.add_argument("--precision", default="highest")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    step = training_step(args.precision)
    for _ in range(2):
        step()
    rounds = [(work_and_path(step, 1)[0], *work_and_path(step, args.threads)) for _ in range(args.rounds)]
    alone, work, path = map(min, zip(*rounds, strict=True))
    print(f"One thread: {alone:.2f} s. Modelled for {args.threads}: {work / alone:.2f} times the work,", end=" ")
    print(f"and a critical path of 1/{alone / path:.1f} of it.")


if __name__ == "__main__":
    main()
