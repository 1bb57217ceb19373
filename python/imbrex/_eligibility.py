"""Decides whether a call can run on an imbrex kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from imbrex._operator import is_transforming

FLOATS = torch.float32, torch.bfloat16, torch.float16
MAX_DIMENSIONS = 7  # the library's 8, less one for splitting an axis

_ORDINARY = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)  # the last two stand in while tracing


_jit_is_tracing = getattr(getattr(torch, "jit", None), "is_tracing", lambda: False)  # TorchScript is on its way out


def obstacle(input: Any, *others: Any) -> str:
    """Why stock PyTorch has to take a call with these tensors, or "" if nothing is in the way.

    `others` may be None. Their types are left for the kernel to check, which names a wrong one.
    """
    if input is None:
        return "the input is not a tensor"
    for tensor in (input, *others):
        if tensor is None:
            continue
        if type(tensor) not in _ORDINARY:
            return f"no kernel for a {type(tensor).__name__}"
        if not tensor.is_cpu:
            return f"no kernel for the device {tensor.device.type}"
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
    return ""


def mismatch(input: Tensor, *others: Tensor | None) -> str:
    """The kernels would take a mixture of these types, but stock refuses it or promotes it by its own rules."""
    mixed = any(other is not None and other.dtype in FLOATS and other.dtype != input.dtype for other in others)
    return "no kernel for operands of different types" if mixed else ""


def autocast(*values: Any) -> Sequence[Any]:
    """As `torch.autocast` would pass them to a product."""
    if not torch.is_autocast_enabled("cpu"):
        return values
    dtype = torch.get_autocast_dtype("cpu")
    return [v.to(dtype) if isinstance(v, Tensor) and v.is_cpu and v.dtype in FLOATS else v for v in values]
