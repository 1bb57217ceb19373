"""Measures the process's resident memory."""

import ctypes
import gc
import sys
import threading
from collections.abc import Callable

from imbrex._runtime.pool import empty_cache


def _release_free_memory() -> None:
    """Gives back what earlier work has freed, since reusing that would hide the growth."""
    gc.collect()
    empty_cache()
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)  # Only glibc has it.


def peak_growth(work: Callable[[], object]) -> int:
    """Returns the most bytes that `work` adds to the resident memory, which is sampled every millisecond."""
    import psutil  # The GPU check imports imbrex on machines that may lack it.

    process = psutil.Process()
    _release_free_memory()
    samples: list[int] = [process.memory_info().rss]
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    samples.append(process.memory_info().rss)
    return max(samples) - samples[0]
