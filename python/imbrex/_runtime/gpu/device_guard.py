"""Gives the native library a device, its current stream, and PyTorch's allocator and choice of determinism."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from imbrex._runtime.native import native


@contextmanager
def device_guard(device: torch.device) -> Iterator[None]:
    def empty(size: int) -> torch.Tensor:
        return torch.empty(max(size, 1), dtype=torch.uint8, device=device)

    is_real = device.type == "cuda"
    with torch.cuda.device(device) if is_real else nullcontext():
        try:
            index, stream = (device.index, torch.cuda.current_stream(device).cuda_stream) if is_real else (-1, 0)
            native.use_gpu(index, stream, empty, torch.are_deterministic_algorithms_enabled())
            yield
        finally:
            native.use_host()
