"""Reuses the memory of large outputs, because page faults on fresh memory cost more than most kernels.

The pool holds ordinary PyTorch storages, each of exactly its tensor's size, so a result can be resized,
saved or shared like any other. A storage is free when the pool is its only holder.
"""

import math
import os
import sys
import threading
from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage

from imbrex._runtime import native

SMALLEST_BYTES = 256 << 10  # the C library reuses smaller blocks well
SPARE_BYTES = 64 << 20  # the pool may grow this far beyond the most that was ever in use at once

# This is private to PyTorch. Without it there is no pool.
_use_count = getattr(torch._C, "_storage_Use_Count", None)


class _Block:
    __slots__ = ("address", "handle", "references", "size", "storage")

    def __init__(self, size: int) -> None:
        self.storage = torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()
        self.size, self.address, self.handle = size, self.storage.data_ptr(), self.storage._cdata
        self.references = sys.getrefcount(self.storage)
        native.advise_huge_pages(self.address, size)

    def is_free(self) -> bool:
        """No tensor uses the storage, and no Python code holds it."""
        assert _use_count is not None
        return bool(_use_count(self.handle) == 1 and sys.getrefcount(self.storage) == self.references)

    def is_intact(self) -> bool:
        """Its last user has not resized it, moved it to shared memory or fixed its size for NumPy."""
        storage = self.storage
        return storage.nbytes() == self.size and storage.data_ptr() == self.address and storage.resizable()


class Pool:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._blocks: dict[int, list[_Block]] = {}  # by size; sizes and blocks both in the order of last use
        self._most_in_use = 0

    def take(self, size: int) -> UntypedStorage:
        with self._lock:
            blocks = self._blocks[size] = self._blocks.pop(size, [])
            block = self._pop_free(blocks)
            if block is None:
                self._make_room(size)
                block = _Block(size)
            self._blocks.setdefault(size, blocks).append(block)
            return block.storage

    def held_bytes(self) -> int:
        with self._lock:
            return sum(size * len(blocks) for size, blocks in self._blocks.items())

    def clear(self) -> None:
        """Memory that is still in use is freed with its tensor."""
        with self._lock:
            self._blocks.clear()
            self._most_in_use = 0

    @staticmethod
    def _pop_free(blocks: list[_Block]) -> _Block | None:
        for index in range(len(blocks) - 1, -1, -1):  # the last used is the most likely to be in cache
            if blocks[index].is_free() and (block := blocks.pop(index)).is_intact():
                return block
        return None

    def _make_room(self, size: int) -> None:
        free = [block for blocks in self._blocks.values() for block in blocks if block.is_free()]
        held = self.held_bytes() + size
        self._most_in_use = max(self._most_in_use, held - sum(block.size for block in free))
        for block in free:
            if held <= self._most_in_use + SPARE_BYTES:
                break
            held -= block.size
            self._blocks[block.size].remove(block)
            if not self._blocks[block.size]:
                del self._blocks[block.size]


pool = Pool()
# For what is needed once in every step, and is too large to fault in again: other sizes cannot displace it.
lasting_pool = Pool()


def _forget_after_fork() -> None:
    for each in pool, lasting_pool:
        Pool.__init__(each)  # another thread may have held the lock


os.register_at_fork(after_in_child=_forget_after_fork)


def empty(shape: Sequence[int], strides: Sequence[int] | None = None, lasting: bool = False) -> Tensor:
    """An uninitialised float32 CPU tensor. `strides` must leave no gaps."""
    size = 4 * math.prod(shape)
    if size >= SMALLEST_BYTES and _use_count is not None:
        tensor = torch.empty(0, dtype=torch.float32, device="cpu")
        return tensor.set_((lasting_pool if lasting else pool).take(size), 0, shape, strides or ())
    if strides is None:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    return torch.empty_strided(shape, strides, dtype=torch.float32, device="cpu")


def empty_cache() -> None:
    """Frees the memory that imbrex keeps for reuse. Existing tensors are not affected."""
    pool.clear()
    lasting_pool.clear()
    native.release_workspace()
