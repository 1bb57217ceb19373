"""Decides whether a call can run on an imbrex kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from imbrex._ops.operator import is_transforming
from imbrex._runtime.device_guard import is_gpu
from imbrex._runtime.native import IS_OFF
from imbrex._runtime.self_test import gpu_unsupported_reason
from imbrex._runtime.target import sunway_unsupported_reason

FLOATS = torch.float32, torch.bfloat16, torch.float16
MAX_DIMENSIONS = 7  # the library's 8, less one for splitting an axis

_ORDINARY = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)  # the last two stand in while tracing


_jit_is_tracing = getattr(getattr(torch, "jit", None), "is_tracing", lambda: False)  # TorchScript is on its way out


def unsupported_reason(input: Any, *others: Any, family: str = "vector") -> str:
    """Why stock PyTorch has to take a call with these tensors, or "" if nothing is in the way.

    `others` may be None. Their types are left for the kernel to check, which names a wrong one.
    `family` is that of the call's kernels on a GPU.
    """
    if IS_OFF:
        return "IMBREX_DISABLE is set"
    if input is None:
        return "the input is not a tensor"
    for tensor in (input, *others):
        if tensor is None:
            continue
        if type(tensor) not in _ORDINARY:
            return f"no kernel for a {type(tensor).__name__}"
        if not (tensor.is_cpu or tensor.is_cuda):
            return f"no kernel for the device {tensor.device.type}"
        if (tensor.is_cuda or input.is_cuda) and tensor.device != input.device:
            return "no kernel for operands on different devices"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "no kernel for sparse or nested tensors"
        if tensor.dim() > MAX_DIMENSIONS:
            return f"no kernel for more than {MAX_DIMENSIONS} dimensions"
    if input.dtype not in FLOATS:
        return f"no kernel for {input.dtype}"
    if is_transforming():
        return "a torch.func transform or forward-mode differentiation is active"
    if _jit_is_tracing():
        return "torch.jit is tracing"
    return device_unsupported_reason(input, family) or sunway_unsupported_reason(*others)


def device_unsupported_reason(input: Tensor, family: str) -> str:
    return (
        gpu_unsupported_reason(input.device, family, input.dtype)
        if is_gpu(input.device)
        else sunway_unsupported_reason(input)
    )


def mismatch(input: Tensor, *others: Tensor | None) -> str:
    """The kernels would take a mixture of these types, but stock refuses it or promotes it by its own rules."""
    mixed = any(other is not None and other.dtype in FLOATS and other.dtype != input.dtype for other in others)
    return "no kernel for operands of different types" if mixed else ""


def autocast_type(value: Any) -> torch.dtype | None:
    """What `torch.autocast` has products computed in on this tensor's device, if it is on."""
    if not isinstance(value, Tensor) or not (value.is_cpu or value.is_cuda):
        return None
    kind = "cuda" if value.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def autocast(*values: Any) -> Sequence[Any]:
    """As `torch.autocast` would pass them to a product."""
    dtype = autocast_type(values[0])
    if dtype is None:
        return values
    return [v.to(dtype) if isinstance(v, Tensor) and v.dtype in FLOATS else v for v in values]


def is_autocast_to_float(input: Any) -> bool:
    """On a GPU, `torch.autocast` widens the input of a norm, a softmax or a sum."""
    return autocast_type(input) is not None and input.is_cuda and input.dtype in FLOATS[1:]
