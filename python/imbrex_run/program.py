"""Finds out what the words after the flags stand for, and replaces this process by that program."""

import os
import shutil
import signal
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

BAD_USAGE, CANNOT_EXECUTE, NOT_FOUND = 2, 126, 127  # These are a shell's exit statuses.


def fail(message: str, status: int = BAD_USAGE) -> NoReturn:
    print(f"imbrex: {message}", file=sys.stderr)
    raise SystemExit(status)


def _is_for_python(path: Path) -> bool:
    """Says whether it is a script or a folder that Python runs. A first line of `#!` may name another program."""
    if path.is_dir():
        return (path / "__main__.py").is_file()
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        line = file.readline(256)
    return b"python" in line if line.startswith(b"#!") else not shutil.which(str(path.absolute()))


def resolve(words: list[str]) -> list[str]:
    """Returns the command for a script, a module or a command, with the arguments as they were."""
    first, *arguments = words
    if first.startswith("-m"):
        return [sys.executable, *words]
    is_named_as_script = first.endswith((".py", ".pyc", ".pyz"))
    if is_named_as_script and Path(first).exists():
        return [sys.executable, *words]
    if shutil.which(first):
        return words
    if beside_imbrex := shutil.which(first, path=sysconfig.get_path("scripts")):  # The environment is not activated.
        return [beside_imbrex, *arguments]
    if _is_for_python(Path(first)):
        return [sys.executable, *words]
    if first and Path(first).exists():
        if Path(first).is_dir() or not os.access(first, os.X_OK):
            fail(f"cannot run {first!r}: it is neither a Python script nor executable", CANNOT_EXECUTE)
        return [f"./{first}", *arguments]
    fail(f"cannot run {first!r}: there is no such {'file' if is_named_as_script else 'script or command'}", NOT_FOUND)


def replace_by(command: list[str]) -> NoReturn:
    """Runs the command as this very process, so that nothing stands between it and its signals or its exit status."""
    try:
        if sys.platform == "win32":
            from imbrex_run import windows

            raise SystemExit(windows.call(command))
        for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, and the command would inherit that.
            signal.signal(number, signal.SIG_DFL)
        os.execvp(command[0], command)
    except OSError as error:
        fail(f"cannot run {command[0]!r}: {error.strerror}", CANNOT_EXECUTE)
