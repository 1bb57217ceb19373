"""Stores the speed-ups that `imbrex bench` has measured against stock, which decide what `optimize` takes over."""

import json
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from imbrex._runtime.cache_folder import cache_folder, write_atomically
from imbrex._runtime.precision import allows_high_precision, current_precision
from imbrex._runtime.target import is_gpu, name_of

_FORMAT = 1

# These are the sizes of the smallest workloads that are measured on a GPU. A smaller call has a larger share of host
# time.
SMALLEST_ON_GPU = {"vector": 8192 * 1024, "gemm": 8192 * 768 * 768, "attention": 8 * 12 * 1024 * 1024 * 64}


def path() -> Path:
    return cache_folder() / "measured.json"


def _read() -> dict[str, Any]:
    """Returns the stored speed-ups. The file is only a cache, so one that cannot be read counts as empty."""
    try:
        stored = json.loads(path().read_text())
        return dict(stored["speedups"]) if stored["format"] == _FORMAT else {}
    except (OSError, RuntimeError, ValueError, KeyError, TypeError):
        return {}


def _key(device: torch.device, family: str, kind: str) -> str:
    """Names one measurement. Machines may share a cache, so a CPU's key has its model as well as the target."""
    name = name_of(device) if is_gpu(device) else f"{name_of(device)} on {torch.cpu.get_capabilities().get('cpu_name')}"
    return f"{name}, imbrex {metadata.version('imbrex')}, PyTorch {torch.__version__}, {family}, {kind}"


@cache
def _is_faster(device: torch.device, family: str, kind: str) -> bool:
    speedup = _read().get(_key(device, family, kind))
    return isinstance(speedup, int | float) and speedup > 1


def is_faster(device: torch.device, family: str, dtype: torch.dtype) -> bool:
    """Says whether this family has won in the type and the precision that it would now be computed in."""
    if family == "gemm" and not is_gpu(device) and current_precision() == "int8":
        return _is_faster(device, family, "int8")
    in_float = "high" if family == "gemm" and allows_high_precision(device) else "fp32"
    return _is_faster(device, family, {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype, in_float))


def record(device: torch.device, speedups: dict[tuple[str, str], float]) -> None:
    """Adds measurements to the file. A key of `speedups` is a family and the benchmark's name for a type."""
    all_speedups = _read() | {_key(device, *which): speedup for which, speedup in speedups.items()}
    path().parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path(), json.dumps({"format": _FORMAT, "speedups": all_speedups}, indent=2).encode())
    _is_faster.cache_clear()
