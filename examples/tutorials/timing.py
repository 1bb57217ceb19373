"""What the tutorials share."""

import time
from collections.abc import Callable
from statistics import median

import imbrex
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def race(ours: Callable[[], object], rival: Callable[[], object], name: str = "the built-in operator") -> None:
    """They take turns, so that the ratio holds on a noisy machine."""
    if DEVICE == "cpu" and imbrex.target().startswith(("sim-", "checked")):
        print(f"not timed, since the target is {imbrex.target()}")
        return
    _seconds(ours), _seconds(rival)
    turns = [(_seconds(ours), _seconds(rival)) for _ in range(31)]
    speed = median(theirs / own for own, theirs in turns)
    print(f"{median(own for own, _ in turns) * 1e3:.2f} ms, which is {speed:.0%} of the speed of {name}")
