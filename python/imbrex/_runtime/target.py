"""What the simulated Sunway target cannot take."""

import os
from typing import Any

import torch
from torch import Tensor

IS_MODELLED = os.environ.get("IMBREX_TARGET") == "sim-sunway"


def sunway_unsupported_reason(*tensors: Any) -> str:
    for tensor in tensors if IS_MODELLED else ():
        if isinstance(tensor, Tensor) and tensor.is_cpu and tensor.dtype in (torch.bfloat16, torch.float16):
            return f"no Sunway kernel for {tensor.dtype}"
    return ""
