"""Holds Triton's IR as plain Python objects."""

import linecache
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from imbrex._jit.diagnostics import CompileError

Shape = tuple[int, ...]


class Place(NamedTuple):
    """Names a line of the author's Python."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


@dataclass(eq=False)
class Value:
    type: str  # It is one element's type, as C++ names it: "bool", "i32", "bf16", "f32*".
    shape: Shape = ()  # A scalar's is empty.
    name: str = ""  # It names the Python variable that its statement assigns.
    definition: "Operation | None" = field(default=None, repr=False)  # A basic block's argument has none.
    is_variable: bool = False  # It is that variable, and not just a part of the statement.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Block:
    arguments: list[Value]
    operations: list["Operation"]


Region = list[Block]


@dataclass(eq=False)
class Operation:
    name: str
    operands: list[Value]
    results: list[Value]
    place: Place | None = None
    text: str = ""  # MLIR prints this after the name, and most attributes can be read only from it.
    regions: list[Region] = field(default_factory=list)

    def __post_init__(self) -> None:
        for result in self.results:
            result.definition = self

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def keywords(self) -> list[str]:
        """Returns the bare words that come first, such as a comparison's predicate."""
        return re.findall(r"\w+", re.split(r'[%:{"]', self.text)[0])

    @property
    def strings(self) -> list[str]:
        quoted = (re.sub(r"\\\\", r"\\5C", text).encode() for text in re.findall(r'"([^"]*)"', self.text))
        return [re.sub(rb"\\(\w\w)", lambda code: bytes([int(code[1], 16)]), text).decode() for text in quoted]

    @property
    def successors(self) -> list[int]:
        """Returns the numbers of the basic blocks that a branch goes to."""
        return [int(number) for number in re.findall(r"\^bb(\d+)", self.text)] if self.name.startswith("cf.") else []

    def attribute(self, name: str) -> str:
        found = re.search(rf"\b{name} = ([-\w]+)", self.text)
        return found[1] if found else ""

    def integers(self, name: str) -> list[int]:
        found = re.search(rf"\b{name} = array<i32: ([^>]*)>", self.text)
        return [int(item) for item in found[1].split(",")] if found else []


def walk(region: Region) -> Iterator[Operation]:
    """Yields operations in the order of the text: each before those inside it."""
    for block in region:
        for operation in block.operations:
            yield operation
            for inner in operation.regions:
                yield from walk(inner)


def is_pointer(type: str) -> bool:
    return type.endswith("*")


def is_float(type: str) -> bool:
    return type.startswith(("f", "bf")) and not is_pointer(type)


def bytes_of(type: str) -> int:
    return 8 if is_pointer(type) else 1 if type == "bool" else int(re.findall(r"\d+", type)[0]) // 8


def unsupported(construct: str, place: Place | None) -> CompileError:
    message = f"imbrex cannot run {construct}"
    return CompileError(f"{place}: {message}\n    {place.source}" if place else message)
