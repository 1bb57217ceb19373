"""Lends the native library a device, its current stream and PyTorch's allocator."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from imbrex._runtime.native import native

IS_SIMULATED = os.environ.get("IMBREX_TARGET", "").startswith("sim-sm")


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda" or (IS_SIMULATED and device.type == "cpu")


@contextmanager
def device_guard(device: torch.device) -> Iterator[None]:
    def empty(size: int) -> torch.Tensor:
        return torch.empty(max(size, 1), dtype=torch.uint8, device=device)

    is_real = device.type == "cuda"
    with torch.cuda.device(device) if is_real else nullcontext():
        try:
            native.use_gpu(
                *((device.index, torch.cuda.current_stream(device).cuda_stream) if is_real else (-1, 0)), empty
            )
            yield
        finally:
            native.use_host()


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(native.target())
