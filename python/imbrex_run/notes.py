"""Lets the processes of a run leave notes for each other, which end with the process that made them.

A file on disk would stay behind after a kill, so on Linux this one has no name but its place under /proc. Other systems
use a temporary folder.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

_folders: list[tempfile.TemporaryDirectory[str]] = []  # Each is removed at exit.


def create() -> str:
    """Makes an empty set of notes, and returns its address."""
    name = f"imbrex-{os.urandom(8).hex()}"
    if sys.platform == "linux":
        return f"{name} /proc/{os.getpid()}/fd/{os.memfd_create(name)}"
    _folders.append(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    (path := Path(_folders[-1].name, name)).touch()
    return f"{name} {path}"


def exist(address: str) -> bool:
    """Says whether their maker still runs. The name is compared, since its number may go to another process."""
    name, _, path = address.partition(" ")
    try:
        return bool(path) and (name in str(Path(path).readlink()) if sys.platform == "linux" else Path(path).exists())
    except OSError:
        return False


@contextmanager
def _locked(path: Path) -> Iterator[IO[str]]:
    with path.open("r+", encoding="utf-8") as file:
        if sys.platform == "linux":
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
            yield file
        else:
            from filelock import FileLock

            with FileLock(path.with_suffix(".lock")):
                yield file
                file.flush()


@contextmanager
def opened(address: str) -> Iterator[dict[str, Any]]:
    """Gives the notes under a lock, and keeps what the block changes. Once they are gone, it gives empty ones."""
    if not exist(address):
        yield {}
        return
    with _locked(Path(address.partition(" ")[2])) as file:
        notes = json.loads((before := file.read()) or "{}")
        yield notes
        if (after := json.dumps(notes)) != before:
            file.seek(0)
            file.write(after.ljust(len(before)))  # One write replaces all, so a kill leaves no half of a note.


def read(address: str) -> dict[str, Any]:
    with opened(address) as notes:
        return notes
