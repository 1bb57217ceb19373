"""Reuses the memory of large outputs, because page faults on fresh memory cost more than most kernels.

The pool holds ordinary PyTorch storages, each of exactly its tensor's size, so a result can be resized,
saved or shared like any other. A storage is free when the pool is its only holder.

Weights' gradients appear just as the activations go, so they are sub-allocated from the activations' free blocks.
That keeps the peak down without giving memory back and faulting it in again in every step.
"""

import math
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, UntypedStorage
from torch.utils import dlpack

from imbrex import _torch_compat as compat
from imbrex._runtime.native import native

SMALLEST_BYTES = 256 << 10  # the C library reuses smaller blocks well
SPARE_BYTES = 64 << 20  # the pool may exceed the most that was ever in use at once by this, or by an eighth
_ALIGNMENT = 64
_RECENT = 4  # blocks of a size that are tried first: a temporary dies young, and is still in cache
_MOST_PARENTS = 8
_CPU = torch.device("cpu")


class _SubAllocation(UntypedStorage):
    """Part of a block, which it keeps alive. It moves to memory of its own when it is resized."""

    def resizable(self) -> bool:
        return True

    def resize_(self, size: int) -> "_SubAllocation":
        assert compat.swap_storages is not None
        own, kept = UntypedStorage(size), min(size, self.nbytes())
        own[:kept].copy_(self[:kept])
        compat.swap_storages(self, own)
        return self


class _Block:
    __slots__ = ("address", "base", "for_gradients", "holders", "room", "size", "storage")

    def __init__(self, size: int, for_gradients: bool) -> None:
        self.storage = torch.empty(size, dtype=torch.uint8, device=_CPU).untyped_storage()
        self.size, self.address, self.for_gradients = size, self.storage.data_ptr(), for_gradients
        self.holders = compat.storage_holders(self.storage)
        self.base = self.holders()
        self.room = 0  # for more sub-allocations
        native.advise_huge_pages(self.address, size)

    def is_free(self) -> bool:
        return self.holders() == self.base

    def is_intact(self) -> bool:
        """Its last user has not resized it, moved it to shared memory or fixed its size for NumPy."""
        storage = self.storage
        return storage.nbytes() == self.size and storage.data_ptr() == self.address and storage.resizable()

    def sub_allocate(self, size: int) -> UntypedStorage:
        assert compat.swap_storages is not None
        start, part = self.size - self.room, _SubAllocation()  # type: ignore[no-untyped-call]
        self.room -= size + -size % _ALIGNMENT
        compat.swap_storages(part, self.storage[start : start + size])
        return part


class _Size:
    """The blocks of one size. PyTorch does not say when a storage is let go, so those in use have to be asked."""

    __slots__ = ("free", "has_gradients", "in_use")

    def __init__(self) -> None:
        self.free: list[_Block] = []
        self.in_use: list[_Block] = []  # when they were last asked
        self.has_gradients = False

    def collect(self) -> None:
        """One pass finds all that a step has let go, which keeps the cost of a block constant on average."""
        blocks, self.in_use = self.in_use, []
        for block in blocks:
            (self.free if block.is_free() else self.in_use).append(block)

    def _pop_free(self) -> _Block | None:
        in_use = self.in_use
        for index in range(len(in_use) - 1, max(-1, len(in_use) - 1 - _RECENT), -1):
            if in_use[index].is_free():
                return in_use.pop(index)
        if not self.free:
            self.collect()
        return self.free.pop() if self.free else None

    def reuse(self) -> _Block | None:
        while (block := self._pop_free()) is not None:
            if block.is_intact():
                block.room = 0
                self.in_use.append(block)
                return block
        return None


class Pool:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._sizes: dict[int, _Size] = {}  # in the order of last use
        self._parents: list[_Block] = []  # the latest of those with room for sub-allocations
        self._most_in_use = 0

    def take(self, size: int, for_gradients: bool = False) -> UntypedStorage:
        with self._lock:
            block = self._reuse(size)
            if block is None and compat.swap_storages is not None and (block := self._reuse_similar(size)):
                block.room = block.size
                return block.sub_allocate(size)
            return (block or self._add(size, for_gradients)).storage

    def take_for_gradient(self, size: int) -> UntypedStorage:
        if compat.swap_storages is None:  # before PyTorch 2.12, a sub-allocation could not be resized
            return self.take(size, for_gradients=True)
        with self._lock:
            self._parents = [b for b in self._parents[-_MOST_PARENTS:] if b.room >= SMALLEST_BYTES and not b.is_free()]
            parent = min((b for b in self._parents if b.room >= size), key=lambda b: b.room, default=None)
            if parent is None:
                parent = self._reuse(size) or self._reuse_larger(size) or self._add(size, for_gradients=True)
                if parent.size == size:
                    return parent.storage
                parent.room = parent.size
                self._parents.append(parent)
            return parent.sub_allocate(size)

    def held_bytes(self) -> int:
        with self._lock:
            return sum(size * (len(blocks.free) + len(blocks.in_use)) for size, blocks in self._sizes.items())

    def clear(self) -> None:
        """Memory that is still in use is freed with its tensor."""
        with self._lock:
            self._sizes, self._parents, self._most_in_use = {}, [], 0

    def _reuse(self, size: int) -> _Block | None:
        if (blocks := self._sizes.pop(size, None)) is None:
            return None
        self._sizes[size] = blocks
        return blocks.reuse()

    def _reuse_similar(self, size: int) -> _Block | None:
        """When each batch has another length, no size comes again."""
        sizes = [
            other for other, blocks in self._sizes.items() if size < other <= 1.6 * size and not blocks.has_gradients
        ]
        return next(filter(None, map(self._reuse, sorted(sizes))), None)

    def _reuse_larger(self, size: int) -> _Block | None:
        """The largest wastes the least at its end, but one that is far too large might be held for one gradient."""
        sizes = [
            other for other, blocks in self._sizes.items() if size < other <= 128 * size and not blocks.has_gradients
        ]
        return next(filter(None, map(self._reuse, sorted(sizes, reverse=True))), None)

    def _add(self, size: int, for_gradients: bool) -> _Block:
        self._make_room(size, for_gradients)
        block, blocks = _Block(size, for_gradients), self._sizes.setdefault(size, _Size())
        blocks.in_use.append(block)
        blocks.has_gradients |= for_gradients
        return block

    def _make_room(self, size: int, for_gradients: bool) -> None:
        for blocks in self._sizes.values():
            blocks.collect()
        # A gradient's own block is needed again in the next step, however large, so only another displaces it.
        spare = [b for blocks in self._sizes.values() for b in blocks.free if for_gradients or not b.for_gradients]
        held = self.held_bytes() + size
        self._most_in_use = max(self._most_in_use, held - sum(block.size for block in spare))
        for block in spare:
            if held <= self._most_in_use + max(SPARE_BYTES, self._most_in_use // 8):
                break
            held -= block.size
            block.room = 0
            self._sizes[block.size].free.remove(block)
        self._sizes = {size: blocks for size, blocks in self._sizes.items() if blocks.free or blocks.in_use}
        self._parents = [parent for parent in self._parents if parent.room > 0]


pool = Pool()
os.register_at_fork(after_in_child=lambda: Pool.__init__(pool))  # another thread may have held the lock


def empty(shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype, is_gradient: bool = False) -> Tensor:
    """An uninitialised CPU tensor. `strides` must leave no gaps."""
    size = dtype.itemsize * math.prod(shape)
    if size >= SMALLEST_BYTES and compat.CAN_COUNT_HOLDERS:
        take = pool.take_for_gradient if is_gradient else pool.take
        try:
            storage = take(size)
        except RuntimeError:  # out of memory, perhaps only for what is kept for reuse
            empty_cache()
            storage = take(size)
        return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, strides or ())
    if strides is None:
        return torch.empty(size=shape, dtype=dtype, device=_CPU)  # by position, a tuple takes twice as long
    return torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)


def maker(shape: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
    """For many contiguous tensors of one kind."""
    if dtype.itemsize * math.prod(shape) >= SMALLEST_BYTES:
        return partial(empty, shape, None, dtype)
    strides = torch.empty(size=shape, device="meta").stride()
    return partial(torch.empty_strided, tuple(shape), strides, dtype=dtype, device=_CPU)


def summable(gradient: Tensor) -> Tensor:
    """Autograd sums gradients in place only in a storage with one holder, which the pool's are not."""
    if type(gradient) is not Tensor or gradient.requires_grad or not native.are_plain((gradient,)):
        return gradient
    return dlpack.from_dlpack(compat.to_dlpack(gradient)) if gradient.nbytes >= SMALLEST_BYTES else gradient


def empty_cache() -> None:
    """Frees the memory that imbrex keeps for reuse. Existing tensors are not affected."""
    pool.clear()
    native.release_workspace()
