"""Turns a launch's arguments into the words that a compiled kernel takes, and runs it."""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from triton.backends.driver import decompose_descriptor
from triton.runtime.errors import OutOfResources

from imbrex._runtime import counters
from imbrex._runtime.native import native
from imbrex._runtime.target import CPU, clock
from imbrex._triton.ir import is_float, is_pointer
from imbrex._triton.targets import target_named

_WORD = (1 << 64) - 1


def _flattened(types: Sequence[Any], arguments: Sequence[Any]) -> Iterator[Any]:
    for type, argument in zip(types, arguments, strict=True):
        if isinstance(type, tuple):
            yield from _flattened(type, argument)
        elif type.startswith("tensordesc"):
            yield from decompose_descriptor(argument)
        elif type != "constexpr":
            yield argument


def _address(name: str, pointer: Any) -> int:
    if pointer is None or isinstance(pointer, int):
        return pointer or 0
    if not (pointer.is_cpu if isinstance(pointer, Tensor) else pointer.device.type == "cpu"):
        raise ValueError(f"{name} is on {pointer.device}, but imbrex runs Triton kernels on CPU tensors")
    address: int = pointer.data_ptr()
    return address


def _extent(pointer: Any) -> int:
    """Counts the bytes from a tensor's first element to the end of its last. A bare address gives -1."""
    # `triton.reinterpret` keeps its tensor as `base`.
    tensor = pointer if isinstance(pointer, Tensor) else getattr(pointer, "base", None)
    if not isinstance(tensor, Tensor):
        return -1
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _converter(name: str, type: str) -> Callable[[Any], Any]:
    return partial(_address, name) if is_pointer(type) else float if is_float(type) else lambda x: int(x) & _WORD


class Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._metadata, self._types = metadata, list(source.signature.values())
        self._converters = [_converter(f"{metadata.name}: {name}", type) for name, type in metadata.parameters]
        self._pack = struct.Struct("".join("d" if is_float(type) else "Q" for _, type in metadata.parameters)).pack
        self._is_checked = target_named(metadata.arch).checks_accesses
        is_flat = not any(isinstance(type, tuple) or type.startswith("tensordesc") for type in self._types)
        self._passed = [number for number, type in enumerate(self._types) if type != "constexpr"] if is_flat else None

    def __call__(
        self,
        x: int,
        y: int,
        z: int,
        stream: int,
        module: Any,
        _: Any,
        details: Any,
        enter: Any,
        leave: Any,
        *given: Any,
    ) -> None:
        passed = self._passed
        arguments = list(_flattened(self._types, given)) if passed is None else [given[number] for number in passed]
        words = self._pack(*[convert(each) for convert, each in zip(self._converters, arguments, strict=True)])
        if self._is_checked:
            words += struct.pack(f"{len(arguments)}q", *map(_extent, arguments))
        if enter:
            enter(details)
        start = clock(CPU) if counters.active else None
        try:
            module.run(x, y, z, words, device=None)
        except native.TilesTooLarge as error:  # An autotuner expects Triton's own exception.
            raise OutOfResources(self._metadata.scratch_bytes, int(str(error).split()[-1]), "LDM") from None
        except TypeError:
            raise TypeError(f"{self._metadata.name}: a grid's sizes must be 32-bit integers, not {x, y, z}") from None
        if start is not None:
            counters.record_kernel(["triton"], counters.Effort(1, clock(CPU) - start), detail=self._metadata.name)
        if leave:
            leave(details)
