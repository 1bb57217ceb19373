"""Marks say what is known of each element of a tensor while rows are skipped.

They are bits in a uint8 tensor that broadcasts to the tensor's shape. They are kept for storages and not for tensors,
so that every view, and every write through a view, is followed without a rule of its own.
"""

import math

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from imbrex import _torch_compat as compat

DIFFERS = 1  # The element may not be stock's.
HIDDEN = 2  # It is so low that a softmax gives it no weight.
ZERO = 4  # It is zero, whatever the skipped rows hold.


class Read(Exception):
    """Says that a marked element may be read. The message names the reader."""


def no_marks(rank: int) -> Tensor:
    return torch.zeros([1] * rank, dtype=torch.uint8, device="cpu")


def has(marks: Tensor, bit: int) -> Tensor:
    return (marks & bit).bool()


def any_along(flags: Tensor, axes: int | list[int]) -> Tensor:
    """Does `flags.any(axes, keepdim=True)`, which stock is slow at on a large mask."""
    return flags.view(torch.uint8).amax(axes, keepdim=True).view(torch.bool)


def flagged(flags: Tensor, bit: int) -> Tensor:
    return flags.to(torch.uint8) * bit


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    return tensor.untyped_storage() if tensor.layout == torch.strided and not tensor.is_nested else None


class Shadow:
    """The marks of one storage. Each stands for `grain` bytes of it, which is usually one row."""

    def __init__(self, storage: UntypedStorage, grain: int, kind: type) -> None:
        self.storage, self.grain, self.is_lazy = storage, grain, kind is not Tensor
        self.marks = torch.zeros(-(-storage.nbytes() // grain), dtype=torch.uint8, device="cpu")
        self.answers: dict[object, bool] = {}  # They say whether a view of each layout differs, until the next write.

    def refine(self, step: int) -> None:
        """Makes the grain a divisor of `step`."""
        if (grain := math.gcd(self.grain, step)) != self.grain:
            self.marks, self.grain = self.marks.repeat_interleave(self.grain // grain), grain

    def view(self, tensor: Tensor) -> tuple[Tensor, bool]:
        """Returns a view of a tensor's marks, and whether the tensor covers all of each grain that it touches."""
        grain, itemsize = self.grain, tensor.itemsize
        start, span, covered = tensor.storage_offset() * itemsize, itemsize, itemsize
        sizes, strides = [], []
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            grains, rest = divmod(stride * itemsize, grain)
            if rest:  # This axis has to stay within a grain.
                span, covered = span + (size - 1) * stride * itemsize, covered * size
            sizes.append(size if grains and not rest else 1)
            strides.append(grains)
        if start % grain + span > grain:
            if grain % itemsize:
                raise Read("a view of a wider type")
            self.refine(itemsize)
            return self.view(tensor)
        return self.marks.as_strided(sizes, strides, start // grain), covered == grain


class Shadows:
    """Holds the marks of many storages. It keeps those storages too, or the pool would reuse one that has marks."""

    def __init__(self) -> None:
        self._of_storage: dict[int, Shadow] = {}
        self._tensors = WeakIdKeyDictionary()  # These are all the marked tensors that have been seen.

    def sweep(self) -> None:
        """Lets go of the storages that no tensor uses any more."""
        self._of_storage = {key: each for key, each in self._of_storage.items() if compat.has_tensors(each.storage)}

    def find(self, tensor: Tensor) -> Shadow | None:
        shadow = self._of_storage.get(id(storage_of(tensor))) if self._of_storage else None
        return shadow if shadow is not None and tensor.numel() else None

    def covers(self, tensor: Tensor) -> bool:
        return self.find(tensor) is not None

    def kept(self) -> list[Tensor]:
        """Returns the marked tensors that a Python object refers to. Autograd holds others, but only for itself."""
        tensors = [torch.empty(0, device="cpu"), *self._tensors]
        unheld, *counts = [compat.python_references(tensor) for tensor in tensors]
        return [tensor for tensor, count in zip(tensors[1:], counts, strict=True) if count > unheld]

    def differs_anywhere(self, tensor: Tensor) -> bool:
        if (shadow := self.find(tensor)) is None:
            return False
        if (layout := (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())) not in shadow.answers:
            shadow.answers[layout] = bool((shadow.view(tensor)[0] & DIFFERS).max())
        return shadow.answers[layout]

    def read(self, tensor: Tensor) -> Tensor:
        shadow = self.find(tensor)
        return no_marks(tensor.dim()) if shadow is None else shadow.view(tensor)[0]

    def note(self, tensor: Tensor) -> None:
        """Remembers a tensor and its base, to see later whether something has kept them."""
        if self.covers(tensor):
            self._tensors.update({each: None for each in (tensor, compat.base_of(tensor)) if each is not None})

    def write(self, tensor: Tensor, marks: Tensor) -> None:
        """Replaces a tensor's marks."""
        shadow, storage = self.find(tensor), storage_of(tensor)
        if storage is None or not tensor.numel() or (shadow is None and not marks.max()):
            return
        marks = marks[(None,) * (tensor.dim() - marks.dim())]
        steps = [
            stride * tensor.itemsize for size, stride in zip(marks.shape, tensor.stride(), strict=True) if size > 1
        ]
        if shadow is None:
            shadow = self._of_storage[id(storage)] = Shadow(storage, math.gcd(*steps) or storage.nbytes(), type(tensor))
        self.note(tensor)
        shadow.answers.clear()
        shadow.refine(math.gcd(*steps))
        view, is_whole = shadow.view(tensor)
        if repeated := [axis for axis, size in enumerate(marks.shape) if size > view.shape[axis]]:
            marks, is_whole = (marks & DIFFERS).amax(repeated, keepdim=True), False
        view.copy_(marks if is_whole else (view | marks) & DIFFERS)
