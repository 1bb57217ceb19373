"""Turns a launch's arguments into the words that a compiled kernel takes, and runs it."""

import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor
from triton.runtime.errors import OutOfResources

from imbrex._runtime import counters
from imbrex._runtime.native import native
from imbrex._runtime.target import CPU, clock
from imbrex._triton.ir import is_float, is_pointer
from imbrex._triton.targets import target_named

_WORD = (1 << 64) - 1

Work = tuple[str, tuple[int, int, int], bytes]  # It has a digest of the C++, the grid and the arguments.
_recording: ContextVar[list[tuple[Work, str]] | None] = ContextVar("recording", default=None)


@contextmanager
def recorded_launches() -> Iterator[list[tuple[Work, str]]]:
    """Gives a list that gains the work of each launch, with the hash of its kernel and options."""
    launches: list[tuple[Work, str]] = []
    token = _recording.set(launches)
    try:
        yield launches
    finally:
        _recording.reset(token)


def _parts_of(descriptor: Any) -> list[Any]:
    """Returns the arguments into which Triton's passes turn a tensor descriptor. Its layout comes twice."""
    layout = *descriptor.shape, *descriptor.strides
    rounds = [descriptor.round_f32_to_tf32] if hasattr(descriptor, "round_f32_to_tf32") else []  # Triton 3.6 lacks it.
    return [descriptor.base, *layout, descriptor.padding == "nan", *rounds, *layout]


def _flattened(types: Sequence[Any], arguments: Sequence[Any]) -> Iterator[Any]:
    for type, argument in zip(types, arguments, strict=True):
        if isinstance(type, tuple):
            yield from _flattened(type, argument)
        elif type.startswith("tensordesc"):
            yield from _parts_of(argument)
        elif type != "constexpr":
            yield argument


def _address(name: str, pointer: Any) -> int:
    if pointer is None or isinstance(pointer, int):
        return pointer or 0
    if not (pointer.is_cpu if isinstance(pointer, Tensor) else pointer.device.type == "cpu"):
        raise ValueError(f"{name} is on {pointer.device}, but imbrex runs Triton kernels on CPU tensors")
    address: int = pointer.data_ptr()
    return address


def _footprint(pointer: Any) -> list[int]:
    """Tells `checked` which bytes a tensor's elements take, in the words that launch.h describes."""
    # `triton.reinterpret` keeps its tensor as `base`.
    tensor = pointer if isinstance(pointer, Tensor) else getattr(pointer, "base", None)
    if not isinstance(tensor, Tensor):
        return [-1, 0]
    if tensor.numel() == 0:
        return [0, 0]
    run, axes = tensor.element_size(), []
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        stride = step * tensor.element_size()
        if stride <= run:
            run += (size - 1) * stride
        elif size > 1:
            axes += [size, stride]
    return [run, len(axes) // 2, *axes]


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
            words += array("q", [word for argument in arguments for word in _footprint(argument)]).tobytes()
        if (launches := _recording.get()) is not None:
            launches.append(((self._metadata.source_digest, (x, y, z), words), self._metadata.hash))
        if enter:
            enter(details)
        start = clock(CPU) if counters.active else None
        try:
            module.run(x, y, z, words, is_cooperative=self._metadata.launch_cooperative_grid, device=None)
        except native.TilesTooLarge as error:  # An autotuner expects Triton's own exception.
            raise OutOfResources(self._metadata.shared, int(str(error).split()[-1]), "LDM") from None
        except TypeError:
            raise TypeError(f"{self._metadata.name}: a grid's sizes must be 32-bit integers, not {x, y, z}") from None
        if start is not None:
            counters.record_kernel(["triton"], counters.Effort(1, clock(CPU) - start), detail=self._metadata.name)
        if leave:
            leave(details)
