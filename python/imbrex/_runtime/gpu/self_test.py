"""Decides whether a family of kernels may run on a device. No family has run on real hardware, so each is tried."""

import hashlib
import os
import subprocess
import sys
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from imbrex._runtime.cache_folder import cache_folder
from imbrex._runtime.gpu.device_guard import device_guard
from imbrex._runtime.native import native
from imbrex._runtime.precision import allows_high_precision
from imbrex._runtime.target import name_of
from imbrex._torch_compat import constant_when_traced

_AMPERE = 80
_MOST_SECONDS = 120  # The child imports PyTorch, and the driver may have PTX to compile.

is_skipped = False  # It is set in a process that is itself the test.
_verdicts: dict[tuple[object, ...], str] = {}


@cache
def architecture(device: torch.device) -> int | str:
    """Returns the GPU's architecture, such as 80, or the reason why imbrex has no code that it can run."""
    if device.type == "cuda" and (torch.version.hip or not native.has_cuda()):
        return "imbrex was built without CUDA" if not torch.version.hip else "no kernel for AMD GPUs"
    try:
        with device_guard(device) as gpu:
            return int(native.gpu_architecture(gpu))
    except RuntimeError as error:
        warnings.warn(f"imbrex leaves {device} to stock PyTorch: {error}", stacklevel=2)
        return str(error)


def _try_in_child(device: torch.device, *arguments: str) -> str:
    """Runs the test in a child process, and returns what went wrong, or "".

    In this process, a fault would leave the CUDA context unusable, and a wrong wait would never end.
    """
    command = sys.executable, "-m", "imbrex._gpu_self_test", str(device), *arguments
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
    try:
        child = subprocess.run(
            command, env=settings, cwd=os.sep, capture_output=True, text=True, errors="replace", timeout=_MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"their test did not end in {_MOST_SECONDS} s"
    except OSError as error:
        return f"their test could not start: {error}"
    if child.returncode == 0:
        return ""
    return ": ".join([f"their test ended with status {child.returncode}", *child.stderr.splitlines()[-1:]])


def _try(device: torch.device, *arguments: str) -> str:
    """Runs the test, unless the cache remembers a pass for this GPU and this build."""
    build = sorted((file.name, file.stat().st_mtime_ns) for file in Path(native.__file__).parent.glob("*.so"))
    key = repr((name_of(device), torch.__version__, build, arguments))
    passed = cache_folder() / "self-test" / hashlib.sha256(key.encode()).hexdigest()
    with suppress(OSError):
        if passed.exists():
            return ""
    if not (fault := _try_in_child(device, *arguments)):
        with suppress(OSError):
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return fault


def _verdict(device: torch.device, family: str, dtype: torch.dtype) -> str:
    precision = "high" if family == "gemm" and allows_high_precision(device) else "highest"
    key = architecture(device), family, dtype, precision
    if key not in _verdicts:
        fault = _try(device, family, str(dtype).removeprefix("torch."), precision)
        _verdicts[key] = fault and f"its {family} kernels for {dtype} are off on {name_of(device)}, where {fault}"
        if fault:
            warnings.warn(f"imbrex: {_verdicts[key]}. Stock PyTorch takes these calls.", stacklevel=2)
    return _verdicts[key]


@constant_when_traced
def gpu_unsupported_reason(device: torch.device, family: str, dtype: torch.dtype) -> str:
    """Returns why a family of kernels may not run on this GPU, or "".

    `family` is "gemm", "fp8", "attention", or "vector" for `map` and `rows`, which the others also use.
    """
    found = architecture(device)
    if isinstance(found, str):
        return found
    if found < _AMPERE and family != "vector" and (family, dtype) != ("gemm", torch.float16):
        return f"no {family} kernel for {dtype} before sm_80"
    if is_skipped:
        return ""
    return _verdict(device, "vector", dtype) or _verdict(device, family, dtype)
