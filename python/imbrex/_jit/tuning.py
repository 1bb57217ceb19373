"""Chooses among a kernel's tile sizes, once for each class of shapes, and remembers the choice on disk."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from imbrex._jit import cache
from imbrex._jit.build import Build
from imbrex._runtime.cache_folder import write_atomically
from imbrex._runtime.native import native
from imbrex._runtime.precision import allows_high_precision
from imbrex._runtime.target import name_of

_ROUNDS = 5


def shape_class(tensors: Sequence[Tensor], device: torch.device) -> tuple[object, ...]:
    """Returns the class of shapes that share one choice of tile sizes.

    Sizes up to the same power of two are alike. The thread count is left out, so that it never changes a result.
    """
    kinds = [(t.dtype, t.is_contiguous(), *[(size - 1).bit_length() for size in t.shape]) for t in tensors]
    return allows_high_precision(device), *kinds


def _processor() -> list[object]:
    return [torch.cpu.get_capabilities().get(name) for name in ("cpu_name", "l1d_cache_size", "l2_cache_size")]


def _seconds(run: Callable[[Build], None], build: Build, device: torch.device) -> float:
    def clock() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = clock()
    run(build)
    return clock() - start


def _fastest(builds: Sequence[Build], run: Callable[[Build], None], device: torch.device) -> int:
    is_timed = device.type == "cuda" or not native.target().startswith(("sim-", "checked"))
    best: dict[int, float] = {}
    for number, build in enumerate(builds):
        try:
            best[number] = _seconds(run, build, device)
        except native.TilesTooLarge:
            if not best and number + 1 == len(builds):
                raise
        if best and not is_timed:
            return number
    for _ in range(_ROUNDS):
        best = {number: min(seconds, _seconds(run, builds[number], device)) for number, seconds in best.items()}
    return min(best, key=best.__getitem__)


def choose(builds: Sequence[Build], kind: object, run: Callable[[Build], None], device: torch.device) -> Build:
    """Returns the fastest build.

    It holds a lock, so that all the ranks on a machine choose alike and get equal bits.
    """
    key = cache.digest([[build.library.name for build in builds], kind, name_of(device), _processor()])
    with cache.locked(key) as folder:
        record = folder / f"{key}.choice"
        try:
            return builds[int(record.read_text())]
        except (OSError, ValueError, IndexError):
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(f"call {builds[0].name} once before a CUDA graph captures it, to tune it") from None
        number = _fastest(builds, run, device)
        write_atomically(record, str(number).encode())
        return builds[number]
