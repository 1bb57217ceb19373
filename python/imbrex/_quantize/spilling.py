"""Finds room for weights that go back to full width, as in a merge, when the whole model does not fit in memory."""

import math
import os
import sys
from collections.abc import Sequence
from tempfile import NamedTemporaryFile

import torch
from torch import Tensor

from imbrex._runtime.cache_folder import cache_folder
from imbrex._runtime.native import native

SMALLEST_BYTES = 1 << 20  # A smaller weight is not worth a file.
RESERVE_BYTES = 3 << 30  # So much memory stays free for other things, such as the products that a merge computes.


def empty_weight(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns an uninitialised tensor. If Linux is short of memory, it is a mapped file, which can be paged out."""
    size = math.prod(shape) * dtype.itemsize
    may_spill = sys.platform == "linux" and device.type == "cpu" and size >= SMALLEST_BYTES
    if not (may_spill and 0 < native.free_memory_bytes() < RESERVE_BYTES + 4 * size):
        return torch.empty(shape, dtype=dtype, device=device)
    (folder := cache_folder()).mkdir(parents=True, exist_ok=True)  # The folder for temporary files may be in memory.
    with NamedTemporaryFile(dir=folder, prefix="weight-") as file:  # The mapping outlives the file's name.
        try:
            os.posix_fallocate(file.fileno(), 0, size)  # Otherwise a full disk would kill the process at a write.
        except OSError as error:
            message = f"A weight at full width fits neither in memory nor in {folder}: {error.strerror}"
            raise OSError(error.errno, message) from error
        return torch.from_file(file.name, shared=True, size=math.prod(shape), dtype=dtype, device="cpu").view(shape)
