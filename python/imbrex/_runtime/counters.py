"""Counts and times what runs while a profile is open."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from imbrex._runtime.forks import after_fork
from imbrex._torch_compat import backward_pass_id


@dataclass
class Effort:
    calls: int = 0
    seconds: float = 0
    flops: int = 0
    bytes: int = 0
    narrow: int = 0  # It counts the multiply-adds in int16 or int8.
    guarded: int = 0  # It counts the multiply-adds that the guard sent to a wider format.
    int8: int = 0  # It counts the part of `narrow` that ran in int8.

    def __add__(self, other: "Effort") -> "Effort":
        return Effort(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


class Counters:
    def __init__(self) -> None:
        self.native: Counter[str] = Counter()
        self.fallback: Counter[str] = Counter()
        self._efforts: defaultdict[str, Effort] = defaultdict(Effort)
        self._stock_efforts: defaultdict[str, Effort] = defaultdict(Effort)
        self._reasons: Counter[tuple[str, str]] = Counter()
        self._notes: Counter[str] = Counter()


class _Thread(threading.local):
    timed_seconds = 0.0  # It sums all recorded time, so that a call can subtract the timed calls inside it.
    is_muted = False  # It is set during a trial run, which is no part of the user's work.
    diverted_to: Counters | None = None


_BACKWARD = " (backward)"

active: list[Counters] = []
_lock = threading.Lock()
thread = _Thread()


def _replace_lock() -> None:
    global _lock
    _lock = threading.Lock()


after_fork(_replace_lock)  # Another thread may have held the lock.


@contextmanager
def counting(counters: Counters) -> Iterator[None]:
    with _lock:
        active.append(counters)
    try:
        yield
    finally:
        with _lock:
            active.remove(counters)


@contextmanager
def diverted() -> Iterator[Counters]:
    """Keeps what this thread records from every profile. A plan's recording stands for calls that are yet to come."""
    before, thread.diverted_to = thread.diverted_to, Counters()
    try:
        yield thread.diverted_to
    finally:
        thread.diverted_to = before


def is_listening() -> bool:
    return bool(active or thread.diverted_to)


def _listening() -> list[Counters]:
    return [thread.diverted_to] if thread.diverted_to else [] if thread.is_muted else active


def _suffix() -> str:
    return _BACKWARD if backward_pass_id() != -1 else ""


def record_kernel(names: Sequence[str], effort: Effort, is_call: bool = True, detail: str = "") -> None:
    """Records a kernel's work.

    `is_call` is false for a further step of a call that was counted already. Each `detail` gets its own row in the
    table.
    """
    backward = _suffix()
    label = " + ".join(dict.fromkeys(names)) + (detail and f": {detail}") + backward
    thread.timed_seconds += effort.seconds
    with _lock:
        for counters in _listening():
            if is_call and not backward:
                counters.native.update(names)
            counters._efforts[label] += effort


def record_stock(name: str, seconds: float) -> None:
    label = name + _suffix()
    thread.timed_seconds += seconds
    with _lock:
        for counters in _listening():
            counters._stock_efforts[label] += Effort(1, seconds)


def record_fallback(name: str, reason: str) -> None:
    if torch.compiler.is_dynamo_compiling() or not is_listening():
        return
    backward = _suffix()
    with _lock:
        for counters in _listening():
            if not backward:
                counters.fallback[name] += 1
            counters._reasons[name + backward, reason] += 1


def record_again(diverted: Counters) -> None:
    """Counts the fallbacks of a recording, for a call of its plan."""
    for (name, reason), count in diverted._reasons.items():
        for _ in range(count):
            record_fallback(name.removesuffix(_BACKWARD), reason)


def record_plan(name: str, cuts: Sequence[str]) -> None:
    """Counts a call of a plan. `cuts` names the operators that it had to leave to Python."""
    operators = ", ".join(f"{operator} x {count}" for operator, count in Counter(cuts).items())
    record_note(f"{name}{_suffix()} ran as a plan" + (f", which was cut by {operators}" if cuts else ""))


def record_note(note: str) -> None:
    if active:
        with _lock:
            for counters in _listening():
                counters._notes[note] += 1
