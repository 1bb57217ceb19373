"""Counts and times what ran on imbrex kernels, and what went to stock PyTorch."""

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from imbrex._runtime.target import IS_MODELLED


@dataclass
class Effort:
    calls: int = 0
    seconds: float = 0
    flops: int = 0
    bytes: int = 0
    narrow: int = 0  # multiply-adds in int16
    guarded: int = 0  # those that the guard sent to float32

    def __add__(self, other: "Effort") -> "Effort":
        return Effort(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def rate(self) -> str:
        amount, unit = (self.flops, "GFLOP/s") if self.flops else (self.bytes, "GB/s")
        return f"{amount / max(self.seconds, 1e-9) / 1e9:8.1f} {unit}"


class Profile:
    """`native` and `fallback` count forward calls by operator. Printing it adds times, rates and reasons."""

    def __init__(self) -> None:
        self.native: Counter[str] = Counter()
        self.fallback: Counter[str] = Counter()
        self._efforts: defaultdict[str, Effort] = defaultdict(Effort)
        self._reasons: Counter[tuple[str, str]] = Counter()

    @property
    def seconds(self) -> float:
        """The time spent in imbrex kernels, forward and backward."""
        return sum(effort.seconds for effort in self._efforts.values())

    @property
    def _seconds_by_kernel(self) -> dict[str, float]:
        return {name: effort.seconds for name, effort in self._efforts.items()}

    @property
    def guarded_share(self) -> float | None:
        """Of the large products at "high" precision, the share of blocks that needed float32. None without any."""
        total = sum(self._efforts.values(), Effort())
        return total.guarded / (total.narrow + total.guarded) if total.narrow + total.guarded else None

    def __str__(self) -> str:
        width = max(map(len, [*self._efforts, "imbrex kernel"]))
        lines = [f"{'imbrex kernel':{width}} {'calls':>7} {'ms':>10} {'rate':>8}"]
        for name, effort in sorted(self._efforts.items(), key=lambda item: -item[1].seconds):
            lines.append(f"{name:{width}} {effort.calls:7} {effort.seconds * 1e3:10.2f} {effort.rate()}")
        if IS_MODELLED:
            lines += ["", "These times and rates are modelled. Nothing ran on a Sunway chip."]
        if self.guarded_share is not None:
            lines += [
                "",
                f"Large products ran in int16, but for {self.guarded_share:.2%} of their blocks, which needed fp32.",
            ]
        if self._reasons:
            lines += ["", "Left to stock PyTorch:"]
            lines += [f"  {name} x {calls}: {reason}" for (name, reason), calls in self._reasons.most_common()]
        return "\n".join(lines)


active: list[Profile] = []
_lock = threading.Lock()
_thread = threading.local()


def _replace_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_replace_lock)  # another thread may have held it


@contextmanager
def profile() -> Iterator[Profile]:
    """Records every imbrex call inside the block, on any thread."""
    record = Profile()
    with _lock:
        active.append(record)
    try:
        yield record
    finally:
        with _lock:
            active.remove(record)


@contextmanager
def muted() -> Iterator[None]:
    """For this thread's calls that are imbrex's own business."""
    _thread.is_muted = True
    try:
        yield
    finally:
        _thread.is_muted = False


def _listeners() -> list[Profile]:
    return [] if getattr(_thread, "is_muted", False) else active


def _is_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def record_kernel(names: Sequence[str], effort: Effort) -> None:
    backward = _is_backward()
    label = " + ".join(dict.fromkeys(names)) + (" (backward)" if backward else "")
    with _lock:
        for record in _listeners():
            if not backward:
                record.native.update(names)
            record._efforts[label] += effort


def record_fallback(name: str, reason: str) -> None:
    if torch.compiler.is_dynamo_compiling() or not active:
        return
    backward = _is_backward()
    with _lock:
        for record in _listeners():
            if not backward:
                record.fallback[name] += 1
            record._reasons[name + (" (backward)" if backward else ""), reason] += 1
