"""Places blocks in a program's scratch memory. Those that are never needed at the same time share a place."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from imbrex._triton.ir import Shape, bytes_of

_LINE = 64  # A cache line has so many bytes.


@dataclass(eq=False)
class Buffer:
    name: str
    type: str
    shape: Shape
    first_use: int = 0
    last_use: int = 0
    offset: int = 0
    pointer: str = ""  # It is read through this pointer, or one for each row, if its elements may lie elsewhere.

    @property
    def padded_shape(self) -> Shape:
        """Pads long rows to an odd number of cache lines, which spreads a column over all the cache's sets."""
        *outer, columns = self.shape
        is_padded = math.prod(outer) > 1 and columns * bytes_of(self.type) >= 4 * _LINE
        return (*outer, columns + is_padded * _LINE // bytes_of(self.type))

    @property
    def bytes(self) -> int:
        return -(-math.prod(self.padded_shape) * bytes_of(self.type) // _LINE) * _LINE

    def __str__(self) -> str:
        """Returns its declaration. Flags are bytes, because GCC does not vectorise an array of bool."""
        array = ("u8" if self.type == "bool" else self.type) + "".join(f"[{size}]" for size in self.padded_shape)
        return f"auto& {self.name} = program.block<{array}>({self.offset});"


class Scratch:
    def __init__(self) -> None:
        self._buffers: list[Buffer] = []
        self._clock = 0

    def add(self, name: str, type: str, shape: Shape) -> Buffer:
        self._clock += 1
        self._buffers.append(Buffer(name, type, shape, self._clock, self._clock))
        return self._buffers[-1]

    def use(self, buffer: Buffer) -> None:
        buffer.last_use = self._clock

    @contextmanager
    def loop(self) -> Iterator[None]:
        """Encloses a loop. A buffer from outside that one iteration uses has to last for the next."""
        self._clock += 1
        start = self._clock
        yield
        for buffer in self._buffers:
            if buffer.first_use < start <= buffer.last_use:
                self.use(buffer)

    def allocate(self) -> int:
        """Gives each buffer the first gap that fits, and returns the bytes that they take together."""
        live: list[Buffer] = []
        for buffer in self._buffers:
            live = [other for other in live if other.last_use >= buffer.first_use]
            for other in sorted(live, key=lambda other: other.offset):
                if other.offset < buffer.offset + buffer.bytes:
                    buffer.offset = other.offset + other.bytes
            live.append(buffer)
        return max((buffer.offset + buffer.bytes for buffer in self._buffers), default=0)
