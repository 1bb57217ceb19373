"""Where stock PyTorch is faster than imbrex, or has to be taken to be: on matrix units, and on any GPU."""

import platform
from collections.abc import Mapping
from typing import Any

import torch

from imbrex._runtime import measured
from imbrex._runtime.target import is_gpu
from imbrex._torch_compat import constant_when_traced


def matrix_units(system: str, machine: str, features: Mapping[str, Any]) -> dict[torch.dtype, str]:
    """Their names, by the type that they take."""
    if (system, machine) == ("Darwin", "arm64"):
        return {torch.float32: "Apple's matrix unit"}
    units = {torch.bfloat16: {"amx_bf16": "AMX", "bf16": "BFMMLA"}, torch.float16: {"amx_fp16": "AMX"}}
    return {dtype: name for dtype, names in units.items() for feature, name in names.items() if features.get(feature)}


MATRIX_UNITS = matrix_units(platform.system(), platform.machine(), torch.cpu.get_capabilities())
_HAS_BFLOAT16_DOT = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
_UNMEASURED = "imbrex bench has not measured ours faster here"


@constant_when_traced
def why_left_to_stock(device: torch.device, family: str, dtype: torch.dtype) -> str:
    """`family` is "gemm", "attention", "vector" or "adamw"."""
    if is_gpu(device):
        return "" if measured.is_faster(device, family, dtype) else _UNMEASURED
    unit = MATRIX_UNITS.get(dtype) if family == "gemm" else None
    if not unit or measured.is_faster(device, family, dtype):
        return ""
    return f"stock has {unit} for {dtype}, and {_UNMEASURED}"


@constant_when_traced
def stock_has_unit(dtype: torch.dtype) -> bool:
    return dtype in MATRIX_UNITS


def has_cpu_instructions(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies a 16-bit type without widening it."""
    return dtype in MATRIX_UNITS or (dtype == torch.bfloat16 and _HAS_BFLOAT16_DOT)
