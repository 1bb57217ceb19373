"""Finds a target's compiler, and runs it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from imbrex._jit import zig
from imbrex._jit.diagnostics import CompileError, explain
from imbrex._jit.scratch_folder import LIBRARY, ScratchFolder
from imbrex._jit.source import Source
from imbrex._runtime.native import native

# A row's expression is a large struct. Unless GCC takes it apart, it is copied through memory for each row.
_GCC = "--param=sra-max-scalarization-size-Ospeed=4096"
_HOST = "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"
_COMPILERS = ["c++", "g++", "clang++"]
_SEARCH_PATHS = "CPATH", "CPLUS_INCLUDE_PATH", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"


def _words(command: str) -> list[str]:
    """Splits a command such as "ccache g++" as a shell does, unless the whole of it is a program's path."""
    try:
        return [command] if shutil.which(command) else shlex.split(command.replace(os.sep, "/"))
    except ValueError:  # A quote was left open.
        return [command]


def _command(variable: str, names: list[str], wanted: str) -> tuple[str, ...]:
    """Returns the compiler, with any launcher and flags from `variable`.

    Paths are absolute, since it runs elsewhere.
    """
    asked = os.environ.get(variable, "").strip()
    words = _words(asked) if asked else []
    found = next(filter(None, map(shutil.which, words[:1] or names)), None)
    if found is None:
        cure = "pip install 'imbrex[compiler]' brings one" if variable == "CXX" else "Install it"
        cause = f"{variable} is {asked!r}, which is no program" if asked else f"found none. {cure}, or set {variable}"
        raise CompileError(f"imbrex.jit needs {wanted}, but {cause}")
    return tuple(str(Path(w).absolute()) if os.sep in w and shutil.which(w) else w for w in [found, *words[1:]])


def _programs(command: tuple[str, ...]) -> list[Path]:
    """Returns each program that a command names, and the file that each is a link to."""
    found = [Path(path) for path in map(shutil.which, command) if path]
    return [*found, *(path.resolve() for path in found)]


@cache
def _has_apples_tools() -> bool:
    """Says whether a Mac's `c++` is a compiler. Until Apple's tools are installed, it only offers to install them."""
    return subprocess.run(["xcode-select", "--print-path"], capture_output=True).returncode == 0


def _system_has_compiler() -> bool:
    """Says whether one is named, or is on the path. One that is found on Windows may suit only Microsoft's ABI."""
    if os.environ.get("CXX", "").strip():
        return True
    is_usable = sys.platform != "win32" and (sys.platform != "darwin" or _has_apples_tools())
    return is_usable and any(map(shutil.which, _COMPILERS))


def _is_gcc(command: tuple[str, ...]) -> bool:
    return not any("clang" in program.name for program in _programs(command))


@dataclass(frozen=True)
class Toolchain:
    compiler: tuple[str, ...]
    flags: tuple[str, ...]
    is_zig: bool = False

    @staticmethod
    def of(target: str) -> "Toolchain":
        """Finds the toolchain for a target of CPU tensors, or for a GPU's architecture such as "sm_80"."""
        if re.fullmatch(r"sm_\d+a?", target):
            toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
            nvcc = _command("CUDACXX", ["nvcc", str(toolkit / "bin/nvcc")], "nvcc")
            code = f"-gencode=arch={target.replace('sm', 'compute')},code={target}"
            return Toolchain(nvcc, (code, "-O2", "-fmad=false", "-Xcompiler=" + ",".join(_HOST), "-x=cu"))
        if target not in (targets := native.available_targets()):
            raise ValueError(f"there is no target {target!r}, only {', '.join(targets)} and GPUs such as sm_80")
        own = (LIBRARY / f"imbrex-{target}.flags").read_text("utf-8").split()
        flags = *_HOST, "-Wno-psabi", "-ftemplate-backtrace-limit=0", *own
        if not _system_has_compiler() and (compiler := zig.command()):
            return Toolchain(compiler, tuple(zig.flags_for(flags)), is_zig=True)
        compiler = _command("CXX", [] if sys.platform == "win32" else _COMPILERS, "a C++20 compiler")
        return Toolchain(compiler, (*flags, *[_GCC] * _is_gcc(compiler)))

    @property
    def is_gcc(self) -> bool:
        return not self.is_zig and _is_gcc(self.compiler)

    def identity(self) -> list[object]:
        """Returns everything besides the source that could change the compiled code."""
        programs = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in _programs(self.compiler)]
        environment = [os.environ.get(name) for name in _SEARCH_PATHS]
        return [self.compiler, programs, self.flags, environment, str(LIBRARY)]

    def build(self, source: Source, module: str, path: Path) -> tuple[Path, list[Path]]:
        """Compiles in an empty folder. Returns the library, and the files that it was made from."""
        folder = ScratchFolder(path, source, module)
        before, libraries = [f for f in self.flags if f[:2] != "-l"], [f for f in self.flags if f[:2] == "-l"]
        command = [*self.compiler, "-std=c++20", "-shared", *before, *folder.include_flags(), "module.cpp"]
        command += [*source.flags, "-MMD", "-MF", "module.d", "-o", "module.so"]
        command += ["-Limbrex", *libraries] if libraries else []  # Only a simulator has any.
        with ExitStack() as stack:
            variables = stack.enter_context(zig.running(self.flags)) if self.is_zig else {}
            environment = os.environ | variables | {"LC_ALL": "C"}
            try:
                run = subprocess.run(command, cwd=path, env=environment, capture_output=True)
            except OSError as error:
                raise CompileError(f"imbrex.jit cannot run {self.compiler[0]}: {error.strerror}") from error
            if run.returncode != 0:
                raise explain(source, os.fsdecode(run.stderr + run.stdout), folder)
        if not ((path / "module.so").exists() and (path / "module.d").exists()):
            raise CompileError(f"{shlex.join(self.compiler)} made no library. Is it a C++ compiler?")
        return path / "module.so", folder.dependencies()
