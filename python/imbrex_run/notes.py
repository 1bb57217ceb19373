"""Lets the processes of a run leave notes for each other, in memory that ends with the process that made it.

A file on disk would stay behind after a kill. This one has no name but its place under /proc.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def create() -> str:
    """Makes an empty set of notes, and returns its address."""
    name = f"imbrex-{os.urandom(8).hex()}"
    return f"{name} /proc/{os.getpid()}/fd/{os.memfd_create(name)}"


def exist(address: str) -> bool:
    """Says whether their maker still runs. The name is compared, since its number may go to another process."""
    name, _, path = address.partition(" ")
    try:
        return bool(path) and name in str(Path(path).readlink())
    except OSError:
        return False


@contextmanager
def opened(address: str) -> Iterator[dict[str, Any]]:
    """Gives the notes under a lock, and keeps what the block changes. Once they are gone, it gives empty ones."""
    if not exist(address):
        yield {}
        return
    with Path(address.partition(" ")[2]).open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        notes = json.loads((before := file.read()) or "{}")
        yield notes
        if (after := json.dumps(notes)) != before:
            file.seek(0)
            file.write(after.ljust(len(before)))  # One write replaces all, so a kill leaves no half of a note.


def read(address: str) -> dict[str, Any]:
    with opened(address) as notes:
        return notes
