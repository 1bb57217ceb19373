"""The units that stock PyTorch multiplies on, and that beat the vector units which imbrex uses."""

import platform
from collections.abc import Mapping
from typing import Any

import torch


def matrix_units(system: str, machine: str, features: Mapping[str, Any]) -> dict[torch.dtype, str]:
    """Their names, by the type that they take."""
    if (system, machine) == ("Darwin", "arm64"):
        return {torch.float32: "Apple's matrix unit"}
    units = {torch.bfloat16: {"amx_bf16": "AMX", "bf16": "BFMMLA"}, torch.float16: {"amx_fp16": "AMX"}}
    return {dtype: name for dtype, names in units.items() for feature, name in names.items() if features.get(feature)}


MATRIX_UNITS = matrix_units(platform.system(), platform.machine(), torch.cpu.get_capabilities())
