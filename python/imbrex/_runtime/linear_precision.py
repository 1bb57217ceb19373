"""Chooses the precision of each linear layer, from what the user asked for and what the device has."""

import warnings
from functools import cache

import torch

from imbrex._runtime.gpu.device_guard import device_guard
from imbrex._runtime.gpu.self_test import architecture, gpu_unsupported_reason
from imbrex._runtime.native import native
from imbrex._runtime.precision import FP8_FORMATS, current_precision
from imbrex._runtime.target import is_gpu
from imbrex._torch_compat import constant_when_traced


@cache
def has_fp8(device: torch.device) -> bool:
    if not is_gpu(device) or isinstance(architecture(device), str):
        return False
    with device_guard(device) as gpu:
        return bool(native.gpu_has_fp8(gpu))


@constant_when_traced
def _can_use_fp8(device: torch.device, dtype: torch.dtype) -> bool:
    if not has_fp8(device):
        warnings.warn(
            f"imbrex's FP8 has no effect on {device}, which is no Hopper GPU with code for sm_90a", stacklevel=2
        )
        return False
    return not gpu_unsupported_reason(device, "fp8", dtype)


def linear_precision(input: torch.Tensor, has_fp8: bool = True) -> str:
    """Returns the precision for a linear layer on this input, which autocast has already cast.

    Every form of the layer asks here, fused or not, so that all give the same bits. Autocast has rounded the operands
    to bfloat16, which is eight times coarser than "high", so that is its default on a CPU.
    """
    precision = current_precision()
    if not precision and input.dtype is torch.bfloat16 and input.is_cpu and torch.is_autocast_enabled("cpu"):
        return "high"
    if precision not in FP8_FORMATS:
        return precision
    is_float = input.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return precision if has_fp8 and is_float and _can_use_fp8(input.device, input.dtype) else ""


def precision_for_result(input: torch.Tensor, dtype: torch.dtype) -> str:
    """Does the same without FP8. A bfloat16 result defaults to "high", which is eight times finer than it."""
    return linear_precision(input, has_fp8=False) or ("high" if dtype == torch.bfloat16 and input.is_cpu else "")


def uses_fp8(input: torch.Tensor) -> bool:
    return linear_precision(input) in FP8_FORMATS
