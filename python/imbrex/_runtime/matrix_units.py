"""Says where stock PyTorch is faster than imbrex, or is assumed to be: on matrix units, and on any GPU."""

import os
import platform
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from imbrex._runtime import measured
from imbrex._runtime.native import native
from imbrex._runtime.precision import current_precision, without_fp8
from imbrex._runtime.target import is_gpu
from imbrex._torch_compat import constant_when_traced, fp32_precision_of


def matrix_units(system: str, machine: str, features: Mapping[str, Any]) -> dict[torch.dtype, str]:
    """Returns the names of a processor's units, by the type that they take."""
    if (system, machine) == ("Darwin", "arm64"):
        return {torch.float32: "Apple's matrix unit"}
    units = {torch.bfloat16: {"amx_bf16": "AMX", "bf16": "BFMMLA"}, torch.float16: {"amx_fp16": "AMX"}}
    return {dtype: name for dtype, names in units.items() for feature, name in names.items() if features.get(feature)}


MATRIX_UNITS = matrix_units(platform.system(), platform.machine(), torch.cpu.get_capabilities())
_HAS_BFLOAT16_DOT = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
_UNMEASURED = "imbrex bench has not measured ours faster here"
_FAMILIES_WITH_PRODUCTS = "gemm", "batched gemm", "attention"


@cache
def _is_amx_refused() -> bool:
    """Asks Linux for the tiles. PyTorch's table says only what the processor has, and an old kernel refuses them."""
    return bool(native.is_amx_refused())


def _unit_for(dtype: torch.dtype) -> str:
    """Returns the name of the unit on which stock multiplies this type, or nothing."""
    unit = MATRIX_UNITS.get(dtype, "")
    return "" if unit == "AMX" and _is_amx_refused() else unit


def _unit_for_rounded_float32() -> str:
    """Returns the name of the unit for 16 bits to which stock has been allowed to give float32, or nothing.

    A precision that the user gave to imbrex comes first, since stock would not keep to it.
    """
    if not MATRIX_UNITS or without_fp8(current_precision()):
        return ""
    switch = fp32_precision_of("mkldnn", "matmul")
    mode = os.environ.get("ONEDNN_DEFAULT_FPMATH_MODE") or os.environ.get("DNNL_DEFAULT_FPMATH_MODE", "")
    if switch == "bf16" or (mode.upper() in ("BF16", "ANY") and MATRIX_UNITS.get(torch.bfloat16) == "BFMMLA"):
        return _unit_for(torch.bfloat16)
    return _unit_for(torch.float16) if switch == "tf32" else ""


@constant_when_traced
def why_left_to_stock(device: torch.device, family: str, dtype: torch.dtype) -> str:
    """Returns the reason why stock keeps this family of calls at any size, or nothing.

    `family` is "gemm", "attention", "vector" or "adamw". On a CPU it may also be "batched gemm", which the benchmark
    never hands over, since imbrex has no matrix unit for it.
    """
    if is_gpu(device):
        return "" if measured.is_faster(device, family, dtype) else _UNMEASURED
    if family not in _FAMILIES_WITH_PRODUCTS:
        return ""
    if dtype == torch.float32 and (unit := _unit_for_rounded_float32()):
        return f"stock has been allowed to round {dtype} for {unit}"
    if not (unit := _unit_for(dtype)) or measured.is_faster(device, family, dtype):
        return ""
    return f"stock has {unit} for {dtype}, and {_UNMEASURED}"


def why_loss_is_left_to_stock(dtype: torch.dtype) -> str:
    """Returns the reason why stock multiplies for the fused loss on a CPU, or nothing.

    The kernel keeps the logits' gradient in float32, so it could not use a unit for 16 bits, whatever was measured.
    """
    if dtype.itemsize == 2 and current_precision() != "int8" and (unit := _unit_for(dtype)):
        return f"stock has {unit} for {dtype}"
    return why_left_to_stock(torch.device("cpu"), "gemm", dtype)


@constant_when_traced
def stock_has_unit(dtype: torch.dtype) -> bool:
    return bool(_unit_for(dtype))


def has_cpu_instructions(dtype: torch.dtype) -> bool:
    """Says whether this CPU multiplies a 16-bit type without widening it."""
    return stock_has_unit(dtype) or (dtype == torch.bfloat16 and _HAS_BFLOAT16_DOT)
