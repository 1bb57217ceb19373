"""Checks and writes the files that commands put their results in."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from imbrex._cli.errors import UsageError


def check_writable(path: Path) -> None:
    """Raises unless the file can be written. Call it before the work, whose results would otherwise be lost."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder, but a file is wanted")
    if not path.parent.is_dir():
        raise UsageError(f"{path} cannot be written: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"{path} cannot be written: permission denied")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}") from error


def write_json(path: Path, report: dict[str, Any]) -> None:
    with writing(path):
        path.write_text(json.dumps(report, indent=2) + "\n")
