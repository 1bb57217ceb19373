"""Marks say what is known of each element of a tensor while rows are skipped.

They are bits in a uint8 tensor that broadcasts to the tensor's shape. They are kept for storages and not for tensors,
so that every view, and every write through a view, is followed without a rule of its own. A tensor of marks is never
changed once it has been handed out, so it can be shared, and recognised by its identity.
"""

import math
import weakref
from functools import cache

import torch
from torch import Tensor, UntypedStorage

from imbrex import _torch_compat as compat

DIFFERS = 1  # The element may not be stock's.
HIDDEN = 2  # It is so low that a softmax gives it no weight.
ZERO = 4  # It is zero, whatever the skipped rows hold.

Layout = tuple[int, int, torch.Size, tuple[int, ...]]  # It holds a tensor's item size, offset, shape and strides.


class Read(Exception):
    """Says that a marked element may be read. The message names the reader."""


@cache
def no_marks(rank: int) -> Tensor:
    return torch.zeros([1] * rank, dtype=torch.uint8, device="cpu")


def highest(marks: Tensor) -> int:
    """Returns the highest mark. It is kept with the marks, since most calls pass theirs on as they are."""
    if "highest" not in (notes := marks.__dict__):
        notes["highest"] = int(marks.max())
    return notes["highest"]  # type: ignore[no-any-return]


def only_differing(marks: Tensor) -> Tensor:
    """Drops all bits but DIFFERS."""
    return marks if highest(marks) <= DIFFERS else marks & DIFFERS


def has(marks: Tensor, bit: int) -> Tensor:
    return (marks & bit).bool()


def any_along(flags: Tensor, axes: int | list[int]) -> Tensor:
    """Does `flags.any(axes, keepdim=True)`, which stock is slow at on a large mask."""
    return flags.view(torch.uint8).amax(axes, keepdim=True).view(torch.bool)


def flagged(flags: Tensor, bit: int) -> Tensor:
    return flags.to(torch.uint8) * bit


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    return tensor.untyped_storage() if tensor.layout == torch.strided and not tensor.is_nested else None


def layout_of(tensor: Tensor) -> Layout:
    return tensor.itemsize, tensor.storage_offset(), tensor.shape, tensor.stride()  # type: ignore[return-value]


class Shadow:
    """The marks of one storage.

    Most storages are written once and read as that same tensor, so its marks are kept just as they came. Only another
    view or a second write spreads them over the storage, where each stands for a grain of bytes, usually one row.
    """

    def __init__(self, tensor: Tensor, storage: UntypedStorage, marks: Tensor) -> None:
        self.storage: UntypedStorage | None = storage  # It is None once no tensor uses it.
        self.is_lazy, self._size = type(tensor) is not Tensor, storage.nbytes()
        self.first, self.first_layout = weakref.ref(tensor), layout_of(tensor)
        self.seen = [self.first] if (base := compat.base_of(tensor)) is None else [self.first, weakref.ref(base)]
        self._views = {self.first_layout: marks}  # These have been read since the latest write.
        self._grains, self._grain = marks, 0  # The grain is zero until the marks are spread.

    def read(self, tensor: Tensor) -> Tensor:
        is_as_it_came = self.first() is tensor and not self._grain
        return self._views[self.first_layout] if is_as_it_came else self.at(layout_of(tensor))

    def at(self, layout: Layout) -> Tensor:
        if layout not in self._views:
            self._spread()
            self._views[layout] = self._view(layout)[0]
        return self._views[layout]

    def write(self, layout: Layout, marks: Tensor) -> None:
        self._spread()
        self._grains, self._views = self._grains.clone(), {}
        self._put(layout, marks)

    def _spread(self) -> None:
        if not self._grain:
            marks = self._views[self.first_layout]
            self._grain = _step(self.first_layout, marks) or self._size
            self._grains = torch.zeros(-(-self._size // self._grain), dtype=torch.uint8, device="cpu")
            self._put(self.first_layout, marks)

    def _put(self, layout: Layout, marks: Tensor) -> None:
        self._refine(_step(layout, marks))
        view, is_whole = self._view(layout)
        if repeated := [axis for axis, size in enumerate(marks.shape) if size > view.shape[axis]]:
            marks, is_whole = (marks & DIFFERS).amax(repeated, keepdim=True), False
        view.copy_(marks if is_whole else (view | marks) & DIFFERS)

    def _refine(self, step: int) -> None:
        """Makes the grain a divisor of `step`."""
        if (grain := math.gcd(self._grain, step)) != self._grain:
            self._grains, self._grain = self._grains.repeat_interleave(self._grain // grain), grain

    def _view(self, layout: Layout) -> tuple[Tensor, bool]:
        """Returns a view of a tensor's marks, and whether the tensor covers all of each grain that it touches."""
        grain, (itemsize, offset, shape, tensor_strides) = self._grain, layout
        start, span, covered = offset * itemsize, itemsize, itemsize
        sizes, strides = [], []
        for size, stride in zip(shape, tensor_strides, strict=True):
            grains, rest = divmod(stride * itemsize, grain)
            if rest:  # This axis has to stay within a grain.
                span, covered = span + (size - 1) * stride * itemsize, covered * size
            sizes.append(size if grains and not rest else 1)
            strides.append(grains)
        if start % grain + span > grain:
            if grain % itemsize:
                raise Read("a view of a wider type")
            self._refine(itemsize)
            return self._view(layout)
        return self._grains.as_strided(sizes, strides, start // grain), covered == grain


def _step(layout: Layout, marks: Tensor) -> int:
    """Returns the largest number of bytes that divides each distance between marks, or zero if there is only one."""
    return math.gcd(*[stride * layout[0] for size, stride in zip(marks.shape, layout[3], strict=True) if size > 1])


class Shadows:
    """Holds the marks of many storages. It keeps those storages too, or the pool would reuse one that has marks."""

    def __init__(self) -> None:
        self.of_storage: dict[UntypedStorage | None, Shadow] = {}

    def sweep(self) -> None:
        """Lets go of the storages that no tensor uses any more."""
        for storage in compat.unused_storages(self.of_storage):
            self.of_storage.pop(storage).storage = None

    def find(self, tensor: Tensor) -> Shadow | None:
        shadow = self.of_storage.get(storage_of(tensor)) if self.of_storage else None
        return shadow if shadow is not None and tensor.numel() else None

    def kept(self) -> list[Tensor]:
        """Returns the marked tensors that a Python object refers to. Autograd holds others, but only for itself."""
        seen = [each() for shadow in self.of_storage.values() for each in shadow.seen]
        seen = [each for each in dict(zip(map(id, seen), seen, strict=True)).values() if each is not None]
        return compat.held_by_python(seen)  # type: ignore[arg-type]

    def differs_anywhere(self, tensor: Tensor) -> bool:
        if (shadow := self.find(tensor)) is None:
            return False
        return bool(highest(only_differing(shadow.read(tensor))))

    def read(self, tensor: Tensor) -> Tensor:
        shadow = self.find(tensor)
        return no_marks(tensor.dim()) if shadow is None else shadow.read(tensor)

    def note(self, tensor: Tensor) -> None:
        """Remembers a tensor and its base, to see later whether something has kept them."""
        if (shadow := self.find(tensor)) is not None:
            shadow.seen += [weakref.ref(each) for each in (tensor, compat.base_of(tensor)) if each is not None]

    def write(self, tensor: Tensor, marks: Tensor) -> None:
        """Replaces a tensor's marks. Raises ValueError if they do not broadcast to its shape."""
        shadow, storage = self.find(tensor), storage_of(tensor)
        if storage is None or not tensor.numel() or (shadow is None and not highest(marks)):
            return
        if missing := tensor.dim() - marks.dim():
            marks = marks[(None,) * missing]
        if [size for size, full in zip(marks.shape, tensor.shape, strict=True) if size not in (1, full)]:
            raise ValueError("The marks do not fit their tensor")
        if shadow is None:
            self.of_storage[storage] = Shadow(tensor, storage, marks)
        else:
            self.note(tensor)
            shadow.write(layout_of(tensor), marks)
