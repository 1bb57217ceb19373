"""Times implementations and the ceilings in turn, so that ratios hold while the machine's speed drifts."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median

import torch

from imbrex._dispatch.run import on_cpu
from imbrex._runtime.native import native

Step = Callable[[], object]


@dataclass(frozen=True)
class Effort:
    rounds: int
    turn_seconds: float  # A short step is repeated for this long.
    most_seconds: float  # No further round starts after this time.


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _seconds(step: Step, repeats: int = 1) -> float:
    start = _clock()
    for _ in range(repeats):
        step()
    return (_clock() - start) / repeats


def take_turns(steps: Mapping[str, Step], effort: Effort) -> dict[str, list[float]]:
    """Returns each step's seconds in each round. The caller has warmed the steps up."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    deadline = time.perf_counter() + effort.most_seconds
    for number in range(effort.rounds):
        if number > 0 and time.perf_counter() > deadline:
            break
        for name, step in steps.items():
            once = _seconds(step)
            repeats = int(effort.turn_seconds / once)
            times[name].append(_seconds(step, repeats) if repeats > 1 else once)
    return times


def ratio(theirs: list[float], ours: list[float]) -> float:
    return median(a / b for a, b in zip(theirs, ours, strict=True))


@dataclass(frozen=True)
class Probe:
    """Pairs a step that runs at a ceiling with the operations or bytes that it gets through."""

    step: Step
    amount: float


def arithmetic_probe(precision: str) -> Probe:
    def step() -> float:
        return float(native.run_at_peak(precision))

    return Probe(step, step())


def memory_probe() -> Probe:
    """Returns a probe that computes `c = a + b` with streaming stores, on arrays far larger than a cache."""
    a, b, c = torch.ones(3, 1 << 25)  # In the pool, these and the workload would displace each other.
    return Probe(lambda: on_cpu(c.dtype)("add", input=a, other=b, alpha=1.0, out=c), 3 * a.nbytes)
