"""Asks a GPU's target what it can do, which needs that GPU to be selected."""

from functools import cache

import torch

from imbrex._runtime.gpu.device_guard import device_guard
from imbrex._runtime.target import Traits, host_traits, traits_of
from imbrex._torch_compat import constant_when_traced


@cache
def _gpu_traits(device: torch.device) -> Traits:
    with device_guard(device) as gpu:
        return traits_of(gpu)


@constant_when_traced
def largest_head(device: torch.device) -> int:
    """Returns the largest size of an attention head that the device takes, or 0 if it takes any."""
    return (_gpu_traits(device) if device.type == "cuda" else host_traits()).largest_head
