"""Selects a GPU, and describes it to the native library: its stream, PyTorch's allocator and choice of determinism."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from imbrex._runtime.native import native


@contextmanager
def device_guard(device: torch.device) -> Iterator[Any]:
    """Yields the `native.Device` that calls inside it have to be passed. A simulated GPU goes by the CPU's name."""

    def empty(size: int) -> torch.Tensor:
        return torch.empty(max(size, 1), dtype=torch.uint8, device=device)

    is_real = device.type == "cuda"
    with torch.cuda.device(device) if is_real else nullcontext():
        index, stream = (device.index, torch.cuda.current_stream(device).cuda_stream) if is_real else (-1, 0)
        yield native.Device(index, stream, empty, torch.are_deterministic_algorithms_enabled())
