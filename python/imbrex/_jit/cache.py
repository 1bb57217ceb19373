"""Keeps compiled kernels on disk.

A manifest lists the digest of each file that a library was made from, and of the library. It is written last, so a
process that is killed leaves nothing that another would trust.
"""

import hashlib
import json
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from imbrex._jit.source import Source
from imbrex._jit.toolchain import Toolchain
from imbrex._runtime.cache_folder import cache_folder, write_atomically


class Compiled(NamedTuple):
    library: Path
    sources: dict[str, str]  # It has the digest of each file that the library was made from.


def digest(value: object) -> str:
    data = value if isinstance(value, bytes) else json.dumps(value, default=str).encode()
    return hashlib.sha256(data).hexdigest()[:32]


@cache
def _stand_in() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="imbrex-", ignore_cleanup_errors=True)


@contextmanager
def locked(key: str) -> Iterator[Path]:
    """Gives the folder in which `key` is this caller's alone. The lock ends with the process, however that ends."""
    with ExitStack() as stack:
        try:
            folder = cache_folder() / "kernels"
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / f"{key}.lock"))
        except (OSError, RuntimeError) as error:
            warnings.warn(f"imbrex cannot keep compiled kernels: {error}", stacklevel=2)
            folder = Path(_stand_in().name)
            stack.enter_context(FileLock(folder / f"{key}.lock"))
        yield folder


def _is_current(digests: dict[str, str]) -> bool:
    return all(digest(Path(path).read_bytes()) == known for path, known in digests.items())


def _find(manifest: Path) -> Compiled | None:
    try:
        stored = json.loads(manifest.read_bytes())
        library = manifest.with_name(stored["library"])
        is_current = _is_current({**stored["sources"], str(library): stored["digest"]})
        return Compiled(library, stored["sources"]) if is_current else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def compiled(source: Source, module: str, toolchain: Toolchain) -> Compiled:
    """Returns a kernel's library from the cache, or compiles it.

    A library's name changes with its contents. Otherwise a process would get the one that it had already loaded.
    """
    key = digest([source.path or source.text, source.include_dirs, source.flags, module, toolchain.identity()])
    with locked(key) as folder:
        manifest = folder / f"{key}.json"
        if found := _find(manifest):
            return found
        with tempfile.TemporaryDirectory(prefix="imbrex-") as scratch:
            start = time.time_ns()
            built, sources = toolchain.build(source, module, Path(scratch))
            code = built.read_bytes()
        library = folder / f"{key}-{digest(code)}.so"
        write_atomically(library, code)
        digests = {str(path): digest(path.read_bytes()) for path in sources if path.exists()}
        # The compiler may have read an earlier state of a file that was saved while it ran.
        if all(path.exists() and not start < path.stat().st_mtime_ns <= time.time_ns() for path in sources):
            entries = {"library": library.name, "digest": digest(code), "sources": digests}
            write_atomically(manifest, json.dumps(entries).encode())
        return Compiled(library, digests)
