"""Reuses the memory of large outputs, because page faults on fresh memory cost more than most kernels.

The pool holds ordinary PyTorch storages, each of exactly its tensor's size, so a result can be resized,
saved or shared like any other. A storage is free when the pool is its only holder.

Weights' gradients appear just as the activations go, so they are sub-allocated from the activations' free blocks.
That keeps the peak down without giving memory back and faulting it in again in every step.

PyTorch does not say when a storage is let go, so the pool has to ask its blocks. Asking them all for each new block
would slow down a program that keeps its results. So each request earns a few questions, and each block that turns out
to be in use spends one. A training step finds most blocks at once, and so saves enough to ask them all when it must.
"""

import bisect
import math
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor, UntypedStorage
from torch.utils import dlpack

from imbrex import _torch_compat as compat
from imbrex._runtime.forks import after_fork
from imbrex._runtime.native import native

SMALLEST_BYTES = 256 << 10  # The C library reuses smaller blocks well.
SPARE_BYTES = 64 << 20  # The pool may exceed the most that was ever in use at once by this, or by an eighth.
_LARGEST_KEPT_ARENA = 32 << 20  # A larger one comes from the pool, where other tensors can use it in between.
_ALIGNMENT = 64
_RECENT = 4  # So many of a size's latest blocks are tried first, since a temporary dies young and is still in cache.
_QUESTIONS_PER_REQUEST = 32
_MOST_PARENTS = 8
_MOST_LENDERS = 64
_CPU = torch.device("cpu")


class _Block:
    __slots__ = ("address", "base", "for_gradients", "room", "size", "storage", "users")

    def __init__(self, size: int, for_gradients: bool) -> None:
        self.storage = torch.empty(size, dtype=torch.uint8, device=_CPU).untyped_storage()
        self.size, self.address, self.for_gradients = size, self.storage.data_ptr(), for_gradients
        self.users = compat.storage_users(self.storage)
        self.base = self.users() + sys.getrefcount(self.storage)
        self.room = 0  # So many bytes are left for more sub-allocations.
        native.advise_huge_pages(self.address, size)

    def is_free(self) -> bool:
        """Says whether no more tensors and Python references hold the storage than when it was made."""
        return self.users() + sys.getrefcount(self.storage) == self.base

    def is_intact(self) -> bool:
        """Says whether its last user left it alone: did not resize it, share it, or fix its size for NumPy."""
        storage = self.storage
        return storage.nbytes() == self.size and storage.data_ptr() == self.address and storage.resizable()

    def sub_allocate(self, size: int) -> UntypedStorage:
        start = self.size - self.room
        self.room -= size + -size % _ALIGNMENT
        return compat.ordinary_slice(self.storage, start=start, size=size)


class _Size:
    """Keeps the blocks of one size."""

    __slots__ = ("_next_to_ask", "free", "has_gradients", "in_use")

    def __init__(self) -> None:
        self.free: list[_Block] = []
        self.in_use: list[_Block] = []  # They were in use when they were last asked. The latest one comes last.
        self.has_gradients = False
        self._next_to_ask = 0

    def collect(self, most: int) -> int:
        """Asks at most so many blocks, from where the last call stopped, and returns how many are still in use."""
        start = self._next_to_ask if max(most, self._next_to_ask) < len(self.in_use) else 0
        still_in_use: list[_Block] = []
        for block in self.in_use[start : start + most]:
            (self.free if block.is_free() else still_in_use).append(block)
        self.in_use[start : start + most] = still_in_use
        self._next_to_ask = start + len(still_in_use)
        return len(still_in_use)

    def pop_free(self) -> _Block | None:
        """Returns one of the latest blocks if it is free, or else one that is known to be."""
        for age, block in enumerate(reversed(self.in_use[-_RECENT:])):
            if block.is_free():
                return self.in_use.pop(-1 - age)
        return self.free.pop() if self.free else None


class Pool:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.clear()

    def clear(self) -> None:
        """Forgets every block. Memory that is still in use is freed with its tensor."""
        with self._lock:
            self._sizes: dict[int, _Size] = {}  # They are in the order of last use.
            self._sorted_sizes: list[int] = []
            self._lenders: dict[int, int] = {}  # It maps a requested size to that of the larger block last lent for it.
            self._parents: list[_Block] = []  # These are the latest blocks with room for sub-allocations.
            self._held = self._most_in_use = self._added_since_trim = 0  # These count bytes.
            self._questions_left = 0

    def take(self, size: int, for_gradients: bool = False) -> UntypedStorage:
        with self._lock:
            self._questions_left += _QUESTIONS_PER_REQUEST
            block = self._reuse(size)
            if block is None and compat.CAN_SLICE_STORAGES and (block := self._reuse_similar(size)):
                block.room = block.size
                return block.sub_allocate(size)
            return (block or self._add(size, for_gradients)).storage

    def take_for_gradient(self, size: int) -> UntypedStorage:
        if not compat.CAN_SLICE_STORAGES:
            return self.take(size, for_gradients=True)
        with self._lock:
            self._questions_left += _QUESTIONS_PER_REQUEST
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
        return self._held

    def _reuse(self, size: int) -> _Block | None:
        if (blocks := self._sizes.pop(size, None)) is None:
            return None
        self._sizes[size] = blocks
        while (block := blocks.pop_free() or self._find_free(blocks)) is not None:
            block.room = 0
            if block.is_intact():
                blocks.in_use.append(block)
                return block
            self._held -= size
        return None

    def _find_free(self, blocks: _Size) -> _Block | None:
        if len(blocks.in_use) <= _RECENT:  # `pop_free` has just asked them all.
            return None
        self._questions_left -= blocks.collect(most=self._questions_left)
        return blocks.free.pop() if blocks.free else None

    def _reuse_similar(self, size: int) -> _Block | None:
        """Finds a block that is a little larger. When each batch has another length, no size comes again.

        While the block that last served this size is in use, the smaller ones mostly are too. So they are asked last,
        or each layer would ask about the blocks of all the layers before it.
        """
        places = self._places_of_sizes(above=size, up_to=1.6 * size)
        passed, lender = 0, self._lenders.get(size, 0)
        if lender in self._sizes and (blocks := self._sizes[lender]).in_use and not blocks.in_use[-1].is_free():
            has_more = blocks.free or blocks.in_use[0] is not blocks.in_use[-1]
            passed = bisect.bisect_left(self._sorted_sizes, lender) - places.start + (not has_more)
        if (block := self._reuse_first(chain(places[passed:], places[:passed]))) is not None:
            if not lender and len(self._lenders) >= _MOST_LENDERS:
                self._lenders.clear()
            self._lenders[size] = block.size
        return block

    def _reuse_larger(self, size: int) -> _Block | None:
        """Finds a larger block to cut gradients from.

        The largest wastes the least at its end, but one that is far too large might be held for a single gradient.
        """
        return self._reuse_first(reversed(self._places_of_sizes(above=size, up_to=128 * size)))

    def _places_of_sizes(self, above: int, up_to: float) -> range:
        return range(bisect.bisect(self._sorted_sizes, above), bisect.bisect(self._sorted_sizes, up_to))

    def _reuse_first(self, places: Iterable[int]) -> _Block | None:
        """Tries the sizes at these places in `_sorted_sizes`, for as long as questions are left."""
        for place in places:
            size = self._sorted_sizes[place]
            if not self._sizes[size].has_gradients and (block := self._reuse(size)):
                return block
            if self._questions_left <= _RECENT:
                break
            self._questions_left -= _RECENT  # `pop_free` has asked up to so many.
        return None

    def _add(self, size: int, for_gradients: bool) -> _Block:
        self._added_since_trim += size
        # Trimming asks every block, so the more there are, the more bytes have to be added before the next time.
        if self._held + size > self._limit() and self._added_since_trim > self._most_in_use // 32:
            self._trim(size, for_gradients)
        block = _Block(size, for_gradients)
        if (blocks := self._sizes.get(size)) is None:
            blocks = self._sizes[size] = _Size()
            bisect.insort(self._sorted_sizes, size)
        blocks.in_use.append(block)
        blocks.has_gradients |= for_gradients
        self._held += size
        return block

    def _limit(self) -> int:
        return self._most_in_use + max(SPARE_BYTES, self._most_in_use // 8)

    def _trim(self, size: int, for_gradients: bool) -> None:
        """Drops free blocks, the longest unused sizes first, until a new block of this size is within the limit."""
        for blocks in self._sizes.values():
            blocks.collect(most=len(blocks.in_use))
        # A gradient's own block is needed again in the next step, however large, so only another displaces it.
        spare = [b for blocks in self._sizes.values() for b in blocks.free if for_gradients or not b.for_gradients]
        self._most_in_use = max(self._most_in_use, self._held + size - sum(block.size for block in spare))
        for block in spare:
            if self._held + size <= self._limit():
                break
            self._held -= block.size
            block.room = 0
            self._sizes[block.size].free.remove(block)
        self._sizes = {size: blocks for size, blocks in self._sizes.items() if blocks.free or blocks.in_use}
        self._sorted_sizes = sorted(self._sizes)
        self._parents = [parent for parent in self._parents if parent.room > 0]
        self._added_since_trim = 0


pool = Pool()
after_fork(lambda: Pool.__init__(pool))  # Another thread may have held the lock.


def empty(shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype, is_gradient: bool = False) -> Tensor:
    """Returns an uninitialised CPU tensor. `strides` must leave no gaps."""
    size = dtype.itemsize * math.prod(shape)
    if size >= SMALLEST_BYTES and compat.CAN_COUNT_HOLDERS:
        take = pool.take_for_gradient if is_gradient else pool.take
        try:
            storage = take(size)
        except RuntimeError:  # Memory ran out, perhaps only because of what the pool keeps for reuse.
            empty_cache()
            storage = take(size)
        return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, strides or ())
    if strides is None:
        return torch.empty(size=shape, dtype=dtype, device=_CPU)  # Passing the size by position takes twice as long.
    return torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)


def maker(shape: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
    """Returns a function that makes contiguous tensors of one shape and type, with little work for each call."""
    if dtype.itemsize * math.prod(shape) >= SMALLEST_BYTES:
        return partial(empty, shape, None, dtype)
    strides = torch.empty(size=shape, device="meta").stride()
    return partial(torch.empty_strided, tuple(shape), strides, dtype=dtype, device=_CPU)


def for_accumulation(gradient: Tensor) -> Tensor:
    """Returns an alias that autograd can accumulate into. That needs a storage which the pool does not hold."""
    if type(gradient) is not Tensor or gradient.requires_grad or not native.are_plain((gradient,)):
        return gradient
    return dlpack.from_dlpack(compat.to_dlpack(gradient)) if gradient.nbytes >= SMALLEST_BYTES else gradient


class _Arena(threading.local):
    tensor: Tensor | None = None
    size = 0


_arenas = [_Arena()]  # Replacing this one object frees the arenas of all threads.


def arena(size: int) -> Tensor:
    """Returns at least so many bytes, for use until this thread's next call. All layers then share one warm piece."""
    if size > _LARGEST_KEPT_ARENA:
        return empty((size,), None, torch.uint8)
    if (kept := _arenas[0]).tensor is None or kept.size < size:
        kept.tensor, kept.size = None, size + size // 4  # The next batch may be a little longer.
        with torch.inference_mode(False):
            kept.tensor = torch.empty(kept.size, dtype=torch.uint8, device=_CPU)
        native.advise_huge_pages(kept.tensor.data_ptr(), kept.size)
    return kept.tensor


def empty_cache() -> None:
    """Frees the memory that imbrex keeps for reuse. Existing tensors are not affected."""
    pool.clear()
    _arenas[0] = _Arena()
    native.release_workspace()
    native.drop_resident_weights()
