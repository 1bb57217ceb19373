"""Decides whether a call can run on an imbrex kernel."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from imbrex import _torch_compat as compat
from imbrex._runtime.gpu.self_test import gpu_unsupported_reason
from imbrex._runtime.native import IS_OFF, WHY_OFF, native
from imbrex._runtime.target import is_gpu, is_unusual_host, takes_16_bit_floats

FLOATS = torch.float32, torch.bfloat16, torch.float16
MAX_DIMENSIONS = 7  # The library takes 8, and needs one for splitting an axis.

# The last two stand for the others while a graph is traced.
ORDINARY_TYPES = (Tensor, torch.nn.Parameter, compat.FakeTensor, compat.FunctionalTensor)
_PLAIN_OR_ABSENT = frozenset({Tensor, torch.nn.Parameter, type(None)})
_WATCHERS = compat.dispatch_mode_count, compat.is_profiler_on, compat.is_functorch_active, compat.has_dual_level

# It says in one call whether the tensors in a tuple are ordinary ones on an ordinary CPU, and nothing is watching.
can_bypass_dispatcher = partial(native.are_plain_unless, (is_unusual_host, *_WATCHERS, compat.is_jit_tracing))


def unsupported_reason(input: Any, *others: Any, family: str = "vector") -> str:
    """Returns why stock PyTorch has to take a call with these tensors, or "" if nothing is in the way.

    `others` may be None. Their types are left for the kernel to check, which names a wrong one.
    `family` is that of the call's kernels on a GPU.
    """
    is_tracing, tensors = is_dynamo_compiling(), (input, *others)
    is_usual = not is_tracing and can_bypass_dispatcher(tensors) and _PLAIN_OR_ABSENT.issuperset(map(type, tensors))
    if is_usual and input is not None and input.dtype in FLOATS:
        return ""
    if reason := _unsupported_tensor(input, others):
        return reason
    if input.dtype not in FLOATS:
        return f"no kernel for {input.dtype}"
    if compat.is_transforming():
        return "a torch.func transform or forward-mode differentiation is active"
    if not is_tracing and compat.is_jit_tracing():
        return "torch.jit is tracing"
    return unsupported_on_device(input, *others, family=family)


def _unsupported_tensor(input: Any, others: Sequence[Any]) -> str:
    if IS_OFF:
        return WHY_OFF
    if input is None:
        return "the input is not a tensor"
    for tensor in (input, *others):
        if tensor is None:
            continue
        if type(tensor) not in ORDINARY_TYPES:
            return f"no kernel for a {type(tensor).__name__}"
        if not (tensor.is_cpu or tensor.is_cuda):
            return f"no kernel for the device {tensor.device.type}"
        if (tensor.is_cuda or input.is_cuda) and tensor.device != input.device:
            return "no kernel for operands on different devices"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "no kernel for sparse or nested tensors"
        if tensor.dim() > MAX_DIMENSIONS:
            return f"no kernel for more than {MAX_DIMENSIONS} dimensions"
    return ""


def unsupported_on_device(input: Tensor, *others: Tensor | None, family: str) -> str:
    if is_gpu(input.device):
        return gpu_unsupported_reason(input.device, family, input.dtype)
    for tensor in () if takes_16_bit_floats(input.device) else (input, *others):
        if tensor is not None and tensor.dtype in FLOATS[1:]:
            return f"no kernel for {tensor.dtype} on this target"
    return ""


def unsupported_option(options: dict[str, Any]) -> str:
    for name, value in options.items():
        if value is not None:
            return f"no kernel for the option {name}"
    return ""


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def mismatch(input: Tensor, *others: Tensor | None) -> str:
    """The kernels would take a mixture of these types, but stock refuses it or promotes it by its own rules."""
    for other in others:
        if other is not None and other.dtype != input.dtype and other.dtype in FLOATS:
            return "no kernel for operands of different types"
    return ""


def autocast_type(value: Any) -> torch.dtype | None:
    """Returns the type in which `torch.autocast` has matmuls computed on this tensor's device, if it is on."""
    if not compat.is_any_autocast_enabled() or not isinstance(value, Tensor) or not (value.is_cpu or value.is_cuda):
        return None
    kind = "cuda" if value.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def autocast(*values: Any) -> Sequence[Any]:
    """Casts the values as `torch.autocast` does for a matmul."""
    if not compat.is_any_autocast_enabled() or (dtype := autocast_type(values[0])) is None:
        return values
    return [v.to(dtype) if isinstance(v, Tensor) and v.dtype in FLOATS else v for v in values]


def is_autocast_to_float(input: Any) -> bool:
    """On a GPU, `torch.autocast` widens the input of a norm, a softmax or a sum."""
    return autocast_type(input) is not None and input.is_cuda and input.dtype in FLOATS[1:]


def widened(*values: Any) -> Sequence[Any]:
    if not compat.is_any_autocast_enabled():
        return values
    return [value.float() if is_autocast_to_float(value) else value for value in values]
