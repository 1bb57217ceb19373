"""Finds the folder of imbrex's caches, and writes files that other processes may be reading."""

import uuid
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    """Returns the folder of imbrex's caches. Anything in it can be deleted at any time."""
    return user_cache_path("imbrex")


def write_atomically(path: Path, data: bytes) -> None:
    """Writes a file under another name and then renames it, so that no reader ever sees a part of it."""
    unfinished = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        unfinished.write_bytes(data)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
