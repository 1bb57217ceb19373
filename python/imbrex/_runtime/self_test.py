"""Decides whether a family of kernels may run on a device. No family has run on real hardware, so each is tried."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

from imbrex._runtime import self_test_cases as cases
from imbrex._runtime.counters import muted
from imbrex._runtime.device_guard import device_guard
from imbrex._runtime.native import native
from imbrex._runtime.precision import FP8_FORMATS, allows_high_precision, current_precision
from imbrex._runtime.target import is_gpu, name_of
from imbrex._torch_compat import constant_when_traced

_AMPERE = 80

_verdicts: dict[tuple[object, ...], str] = {}
_trial = threading.local()


@cache
def architecture(device: torch.device) -> int | str:
    """Or why there is no code that it can run."""
    if device.type == "cuda" and (torch.version.hip or not native.has_cuda()):
        return "imbrex was built without CUDA" if not torch.version.hip else "no kernel for AMD GPUs"
    try:
        with device_guard(device):
            return int(native.gpu_architecture())
    except RuntimeError as error:
        warnings.warn(f"imbrex leaves {device} to stock PyTorch: {error}", stacklevel=2)
        return str(error)


def _try(device: torch.device, family: str, dtype: torch.dtype) -> str:
    _trial.is_running = True
    # The device's own autograd thread may be the one that is waiting for this.
    with muted(), torch.autograd.set_multithreading_enabled(False):
        for case in cases.cases(family):
            try:
                error = cases.error(case, device, dtype)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as failure:
                return f"{case.operator} failed: {failure}"
            if not error <= cases.tolerance(device, dtype, case.fp8):
                return f"{case.operator} differs from stock by {error:.1e}"
    return ""


def _verdict(device: torch.device, family: str, dtype: torch.dtype) -> str:
    key = architecture(device), family, dtype, family == "gemm" and allows_high_precision(device)
    if key not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "its kernels have not been tried yet, and a CUDA graph is being captured"
        with ThreadPoolExecutor(1) as fresh:  # a new thread has none of the caller's modes
            fault = fresh.submit(_try, device, family, dtype).result()
        _verdicts[key] = fault and f"its {family} kernels for {dtype} are off on {name_of(device)}, where {fault}"
        if fault:
            warnings.warn(f"imbrex: {_verdicts[key]}. Stock PyTorch takes these calls.", stacklevel=2)
    return _verdicts[key]


@constant_when_traced
def gpu_unsupported_reason(device: torch.device, family: str, dtype: torch.dtype) -> str:
    """`family` is "gemm", "fp8", "attention", or "vector" for `map` and `rows`, which the others also use."""
    found = architecture(device)
    if isinstance(found, str):
        return found
    if found < _AMPERE and family != "vector" and (family, dtype) != ("gemm", torch.float16):
        return f"no {family} kernel for {dtype} before sm_80"
    if getattr(_trial, "is_running", False):
        return ""
    return _verdict(device, "vector", dtype) or _verdict(device, family, dtype)


@cache
def has_fp8(device: torch.device) -> bool:
    if not is_gpu(device) or isinstance(architecture(device), str):
        return False
    with device_guard(device):
        return bool(native.gpu_has_fp8())


@constant_when_traced
def _can_use_fp8(device: torch.device, dtype: torch.dtype) -> bool:
    if not has_fp8(device):
        warnings.warn(
            f"imbrex's FP8 has no effect on {device}, which is no Hopper GPU with code for sm_90a", stacklevel=2
        )
        return False
    return not gpu_unsupported_reason(device, "fp8", dtype)


def linear_precision(input: torch.Tensor, has_fp8: bool = True) -> str:
    """For a linear layer on this input."""
    precision = current_precision()
    if precision not in FP8_FORMATS:
        return precision
    is_float = input.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return precision if has_fp8 and is_float and _can_use_fp8(input.device, input.dtype) else ""


def precision_for_result(input: torch.Tensor, dtype: torch.dtype) -> str:
    """With no FP8. By default, a result that is rounded to bfloat16 gets products that are only eight times finer."""
    return linear_precision(input, has_fp8=False) or ("high" if dtype == torch.bfloat16 and input.is_cpu else "")


def uses_fp8(input: torch.Tensor) -> bool:
    return linear_precision(input) in FP8_FORMATS
