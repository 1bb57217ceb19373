"""Measures the process's resident memory."""

import ctypes
import gc
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from imbrex._runtime.pool import empty_cache


def _release_free_memory() -> None:
    """Gives back what earlier work has freed, since reusing that would hide the growth."""
    gc.collect()
    empty_cache()
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)  # Only glibc has it.


@cache
def _process(pid: int) -> Any:
    import psutil  # The GPU check imports imbrex on machines that may lack it.

    return psutil.Process(pid)


def resident_bytes() -> int:
    return int(_process(os.getpid()).memory_info().rss)


def bytes_at_rest() -> int:
    """Returns the resident memory without what is only kept for reuse."""
    _release_free_memory()
    return resident_bytes()


def peak_growth(work: Callable[[], object], gauge: Callable[[], int] = resident_bytes) -> int:
    """Returns the most bytes that `work` adds to the memory that `gauge` reads, which is sampled every millisecond."""
    _release_free_memory()
    samples = [gauge()]
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(gauge())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    samples.append(gauge())
    return max(samples) - samples[0]
