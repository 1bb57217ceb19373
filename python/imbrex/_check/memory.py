"""Measures the process's resident memory, where the system shows it."""

import ctypes
import gc
import os
import threading
from collections.abc import Callable
from pathlib import Path

from imbrex._runtime.pool import empty_cache

_STATISTICS = Path("/proc/self/statm")


def resident_bytes() -> int:
    return int(_STATISTICS.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def peak_growth(work: Callable[[], object]) -> int | None:
    """The most memory that `work` adds, sampled every millisecond. None where that cannot be read."""
    gc.collect()
    empty_cache()
    if not _STATISTICS.exists():
        work()
        return None
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)  # or earlier work's free memory would hide the growth
    samples, done = [resident_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(resident_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return max(*samples, resident_bytes()) - samples[0]
