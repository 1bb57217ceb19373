"""Reads the IDX files that MNIST and its relatives come in."""

import gzip
import math
import re
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from imbrex._cli.errors import UsageError

MAX_BYTES = 4 << 30  # A whole file is held in memory.

_ELEMENT_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_LEVELS = "*", "*/*", "*/*/*"
_SPLIT_NAMES = {"train": "train", "test": "t10k|test"}


def _pattern(split: str, kind: str) -> re.Pattern[str]:
    return re.compile(rf"(?!\.).*({split})[-_.]({kind})([-_.]idx\d?([-_.]\w+)?)?(\.gz)?", re.IGNORECASE)


def is_in(folder: Path) -> bool:
    pattern = _pattern("|".join(_SPLIT_NAMES.values()), "images|labels")
    return any(pattern.fullmatch(path.name) and path.is_file() for level in _LEVELS for path in folder.glob(level))


def find(folder: Path, split: str, kind: str) -> Path:
    """Finds the file of "images" or "labels" for "train" or "test", in `folder` or up to two levels below it."""
    pattern = _pattern(_SPLIT_NAMES[split], kind)
    for level in _LEVELS:
        found = sorted(path for path in folder.glob(level) if pattern.fullmatch(path.name) and path.is_file())
        if len({path.name.lower().removesuffix(".gz").replace(".", "-") for path in found}) > 1 or (
            len({path.parent for path in found}) > 1
        ):
            names = ", ".join(str(path.relative_to(folder)) for path in found)
            raise UsageError(f"{folder} holds more than one set of {split} {kind}: {names}")
        if found:
            return found[0]
    example = f"{_SPLIT_NAMES[split].split('|')[0]}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
    raise UsageError(f"{folder} has no {split} {kind}: expected a file such as {example} or {example}.gz")


def read(path: Path) -> Tensor:
    try:
        with path.open("rb") as file:
            is_gzipped = file.peek(2).startswith(b"\x1f\x8b")  # Browsers unpack files and keep their names.
            return _parse(gzip.GzipFile(fileobj=file) if is_gzipped else file, path)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} cannot be read: {error}") from error


def _read_exactly(file: BufferedIOBase, count: int, path: Path) -> bytearray:
    data = bytearray()
    while len(data) < count:  # It reads in pieces, so that a false size allocates nothing.
        piece = file.read(min(count - len(data), 1 << 24))
        if not piece:
            raise UsageError(f"{path} is truncated: {count - len(data):,} more bytes were expected")
        data += piece
    return data


def _parse(file: BufferedIOBase, path: Path) -> Tensor:
    zero, code, rank = struct.unpack(">HBB", _read_exactly(file, 4, path))
    if zero != 0 or code not in _ELEMENT_TYPES or not 1 <= rank <= 4:
        raise UsageError(f"{path} is not an IDX file")
    shape = struct.unpack(f">{rank}I", _read_exactly(file, 4 * rank, path))
    element = np.dtype(_ELEMENT_TYPES[code])
    size = math.prod(shape) * element.itemsize
    if not 0 < size <= MAX_BYTES:
        raise UsageError(f"{path} claims a shape of {list(shape)}: it must hold from 1 byte to {MAX_BYTES >> 30} GiB")
    values = np.frombuffer(_read_exactly(file, size, path), element)
    if file.read(1):  # This read also makes gzip check its checksum.
        raise UsageError(f"{path} holds more data than its shape of {list(shape)} accounts for")
    return torch.from_numpy(values.astype(element.newbyteorder("="), copy=False)).reshape(shape)
