"""Uses Zig's Clang, which pip can install, where the system has no C++ compiler."""

import os
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from imbrex._runtime.cache_folder import cache_folder

_SYSTEMS = {"linux": "linux-gnu.2.28", "win32": "windows-gnu", "darwin": "macos"}
_PROCESSORS = {"amd64": "x86_64", "arm64": "aarch64"}


def command() -> tuple[str, ...] | None:
    """Returns the compiler, if the package is installed. With a target, Zig looks for no library of the system's."""
    spec = find_spec("ziglang")
    if spec is None or spec.origin is None:
        return None
    machine = platform.machine().lower()
    target = f"{_PROCESSORS.get(machine, machine)}-{_SYSTEMS[sys.platform]}"
    return str(Path(spec.origin).with_name("zig.exe" if sys.platform == "win32" else "zig")), "c++", "-target", target


def flags_for(flags: Sequence[str]) -> list[str]:
    """Translates a target's flags. Zig builds its C++ library for each level of optimisation, so there is just one."""
    kept = [flag for flag in flags if not flag.startswith(("-O", "-mtune"))]
    kept += ["-mevex512"] * ("-mavx512f" in flags)  # Without it, Zig keeps AVX-512 to vectors of 256 bits.
    # That library is a private one, and must not be mixed with the one that the process has.
    return [*kept, "-O2", "-g0", *["-Wl,-Bsymbolic"] * (sys.platform == "linux")]


@contextmanager
def running(flags: Sequence[str]) -> Iterator[dict[str, str]]:
    """Gives the variables for a compilation, and announces the first with these instructions, which is slow."""
    folder = Path(os.environ.get("ZIG_GLOBAL_CACHE_DIR") or cache_folder() / "zig").absolute()
    instructions = "".join(flag for flag in flags if flag.startswith(("-mavx", "-mf")))
    marker = folder / f"imbrex-{version('ziglang')}{instructions}"
    if not marker.exists():
        print("imbrex: Zig is building its C++ library. That takes a minute or two, and only once.", file=sys.stderr)
    yield {"ZIG_GLOBAL_CACHE_DIR": str(folder), "ZIG_LOCAL_CACHE_DIR": str(folder)}
    marker.touch()
