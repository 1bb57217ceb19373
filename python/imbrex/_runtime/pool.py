"""Reuses the memory of large outputs, because page faults on fresh memory cost more than most kernels.

The pool holds ordinary PyTorch storages, each of exactly its tensor's size, so a result can be resized,
saved or shared like any other. A storage is free when the pool is its only holder.

Weights' gradients appear just as the activations go, so they are lodged in the activations' free blocks.
That keeps the peak down without giving memory back and faulting it in again in every step.
"""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from imbrex._runtime.native import native

SMALLEST_BYTES = 256 << 10  # the C library reuses smaller blocks well
SPARE_BYTES = 64 << 20  # the pool may exceed the most that was ever in use at once by this, or by an eighth
_ALIGNMENT = 64

# This is private to PyTorch. Without it there is no pool.
_use_count = getattr(torch._C, "_storage_Use_Count", None)


class _Block:
    __slots__ = ("address", "for_gradients", "handle", "references", "room", "size", "storage")

    def __init__(self, size: int, for_gradients: bool) -> None:
        self.storage = torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()
        self.size, self.address, self.handle = size, self.storage.data_ptr(), self.storage._cdata
        self.references = sys.getrefcount(self.storage)
        self.for_gradients = for_gradients
        self.room = 0  # for more lodgers
        native.advise_huge_pages(self.address, size)

    def is_free(self) -> bool:
        """No tensor or lodger uses the storage, and no Python code holds it."""
        assert _use_count is not None
        return bool(_use_count(self.handle) == 1 and sys.getrefcount(self.storage) == self.references)

    def is_intact(self) -> bool:
        """Its last user has not resized it, moved it to shared memory or fixed its size for NumPy."""
        storage = self.storage
        return storage.nbytes() == self.size and storage.data_ptr() == self.address and storage.resizable()

    def lodge(self, size: int) -> UntypedStorage:
        """A storage of its own, which keeps this one alive."""
        start = self.size - self.room
        self.room -= size + -size % _ALIGNMENT
        return self.storage[start : start + size]  # type: ignore[no-any-return]


class Pool:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._blocks: dict[int, list[_Block]] = {}  # by size; sizes and blocks both in the order of last use
        self._hosts: list[_Block] = []  # those with room
        self._most_in_use = 0

    def take(self, size: int) -> UntypedStorage:
        with self._lock:
            block = self._reuse(size) or self._add(size, for_gradients=False)
            block.room = 0
            return block.storage

    def take_for_gradient(self, size: int) -> UntypedStorage:
        with self._lock:
            self._hosts = [host for host in self._hosts if host.room >= SMALLEST_BYTES and not host.is_free()]
            host = min((host for host in self._hosts if host.room >= size), key=lambda host: host.room, default=None)
            if host is None:
                host = self._reuse(size) or self._reuse_larger(size) or self._add(size, for_gradients=True)
                host.room = host.size
                self._hosts.append(host)
            return host.lodge(size)

    def held_bytes(self) -> int:
        with self._lock:
            return sum(size * len(blocks) for size, blocks in self._blocks.items())

    def clear(self) -> None:
        """Memory that is still in use is freed with its tensor."""
        with self._lock:
            self._blocks, self._hosts, self._most_in_use = {}, [], 0

    def _keep(self, block: _Block) -> _Block:
        self._blocks[block.size] = self._blocks.pop(block.size, [])
        self._blocks[block.size].append(block)
        return block

    def _reuse_larger(self, size: int) -> _Block | None:
        """The largest wastes the least at its end, but one that is far too large might be held for one lodger."""
        sizes = sorted((other for other in self._blocks if size < other <= 128 * size), reverse=True)
        return next(filter(None, (self._reuse(other) for other in sizes if not self._is_reserved(other))), None)

    def _is_reserved(self, size: int) -> bool:
        return any(block.for_gradients for block in self._blocks[size])

    def _reuse(self, size: int) -> _Block | None:
        blocks = self._blocks.get(size, [])
        for index in range(len(blocks) - 1, -1, -1):  # the last used is the most likely to be in cache
            if blocks[index].is_free() and (block := blocks.pop(index)).is_intact():
                return self._keep(block)
        return None

    def _free_blocks(self) -> Iterator[_Block]:
        return (block for blocks in self._blocks.values() for block in blocks if block.is_free())

    def _add(self, size: int, for_gradients: bool) -> _Block:
        # A gradient's own block is needed again in the next step, however large, so only another displaces it.
        spare = [block for block in self._free_blocks() if for_gradients or not block.for_gradients]
        held = self.held_bytes() + size
        self._most_in_use = max(self._most_in_use, held - sum(block.size for block in spare))
        for block in spare:
            if held <= self._most_in_use + max(SPARE_BYTES, self._most_in_use // 8):
                break
            held -= block.size
            block.room = 0
            self._blocks[block.size].remove(block)
        self._blocks = {size: blocks for size, blocks in self._blocks.items() if blocks}
        self._hosts = [host for host in self._hosts if host.room > 0]
        del spare
        return self._keep(_Block(size, for_gradients))


pool = Pool()
os.register_at_fork(after_in_child=lambda: Pool.__init__(pool))  # another thread may have held the lock


def empty(shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype, is_gradient: bool = False) -> Tensor:
    """An uninitialised CPU tensor. `strides` must leave no gaps. A weight's gradient cannot be enlarged."""
    size = dtype.itemsize * math.prod(shape)
    if size >= SMALLEST_BYTES and _use_count is not None:
        take = pool.take_for_gradient if is_gradient else pool.take
        try:
            storage = take(size)
        except RuntimeError:  # out of memory, perhaps only for what is kept for reuse
            empty_cache()
            storage = take(size)
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides or ())
    if strides is None:
        return torch.empty(size=shape, dtype=dtype, device="cpu")  # by position, a tuple takes twice as long
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def maker(shape: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
    """For many contiguous tensors of one kind."""
    if dtype.itemsize * math.prod(shape) >= SMALLEST_BYTES:
        return partial(empty, shape, None, dtype)
    strides = torch.empty(size=shape, device="meta").stride()
    return partial(torch.empty_strided, tuple(shape), strides, dtype=dtype, device=torch.device("cpu"))


def empty_cache() -> None:
    """Frees the memory that imbrex keeps for reuse. Existing tensors are not affected."""
    pool.clear()
    native.release_workspace()
