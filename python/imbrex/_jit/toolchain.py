"""Finds a target's compiler, and runs it."""

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from imbrex._jit.diagnostics import CompileError, explain
from imbrex._jit.source import Source
from imbrex._runtime.native import native

LIBRARY = Path(native.__file__).parent

# A row's expression is a large struct. Unless GCC takes it apart, it is copied through memory for each row.
_GCC = "--param=sra-max-scalarization-size-Ospeed=4096"
_HOST = "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"
_SEARCH_PATHS = "CPATH", "CPLUS_INCLUDE_PATH", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"


def _words(command: str) -> list[str]:
    """Splits a command such as "ccache g++" as a shell does, unless the whole of it is a program's path."""
    try:
        return [command] if shutil.which(command) else shlex.split(command)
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
        cause = (
            f"{variable} is {asked!r}, which is no program" if asked else f"found none. Install it, or set {variable}"
        )
        raise CompileError(f"imbrex.jit needs {wanted}, but {cause}")
    return tuple(str(Path(w).absolute()) if os.sep in w and shutil.which(w) else w for w in [found, *words[1:]])


def _programs(command: tuple[str, ...]) -> list[Path]:
    """Returns each program that a command names, and the file that each is a link to."""
    found = [Path(path) for path in map(shutil.which, command) if path]
    return [*found, *(path.resolve() for path in found)]


def _is_gcc(command: tuple[str, ...]) -> bool:
    return not any("clang" in program.name for program in _programs(command))


@dataclass(frozen=True)
class Toolchain:
    compiler: tuple[str, ...]
    flags: tuple[str, ...]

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
        compiler = _command("CXX", ["c++", "g++", "clang++"], "a C++20 compiler")
        own = (LIBRARY / f"imbrex-{target}.flags").read_text().split()
        return Toolchain(
            compiler, (*_HOST, *[_GCC] * _is_gcc(compiler), "-Wno-psabi", "-ftemplate-backtrace-limit=0", *own)
        )

    @property
    def is_gcc(self) -> bool:
        return _is_gcc(self.compiler)

    def identity(self) -> list[object]:
        """Returns everything besides the source that could change the compiled code."""
        programs = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in _programs(self.compiler)]
        environment = [os.environ.get(name) for name in _SEARCH_PATHS]
        return [self.compiler, programs, self.flags, environment, str(LIBRARY)]

    def build(self, source: Source, module: str, folder: Path) -> tuple[Path, list[Path]]:
        """Returns the library, and the files that it was made from.

        Every path is a link with a plain name, because nvcc hands its arguments on through a shell.
        """
        links = {"imbrex": LIBRARY} | {f"include{i}": path for i, path in enumerate(source.include_dirs)}
        if source.path is None:
            (folder / "near").mkdir()
            (folder / "near/source").write_text(source.text, "utf-8")
        else:
            links["near"] = source.path.parent
        for name, path in links.items():
            (folder / name).symlink_to(path)
        (folder / "module.cpp").write_bytes(os.fsencode(module))
        includes = ["-Iimbrex/include", "-I.", *(f"-Iinclude{i}" for i in range(len(source.include_dirs)))]
        before, libraries = [f for f in self.flags if f[:2] != "-l"], [f for f in self.flags if f[:2] == "-l"]
        command = [*self.compiler, "-std=c++20", "-shared", *before, *includes, "module.cpp", *source.flags]
        command += ["-MMD", "-MF", "module.d", "-o", "module.so", "-Limbrex", "-limbrex", *libraries]
        try:
            run = subprocess.run(command, cwd=folder, env=os.environ | {"LC_ALL": "C"}, capture_output=True)
        except OSError as error:
            raise CompileError(f"imbrex.jit cannot run {self.compiler[0]}: {error.strerror}") from error
        if run.returncode != 0:
            raise explain(source, os.fsdecode(run.stderr + run.stdout), folder, links)
        if not ((folder / "module.so").exists() and (folder / "module.d").exists()):
            raise CompileError(f"{shlex.join(self.compiler)} made no library. Is it a C++ compiler?")
        return folder / "module.so", _dependencies(folder, links)


def _dependencies(folder: Path, links: dict[str, Path]) -> list[Path]:
    rule = os.fsdecode((folder / "module.d").read_bytes()).replace("\\\n", " ").partition(":")[2]
    names = (re.sub(r"\\([ \t#])|\$(\$)", r"\1\2", word) for word in re.findall(r"(?:\\[ \t]|\S)+", rule))
    paths = {links[p.parts[0]].joinpath(*p.parts[1:]) if p.parts[0] in links else p for p in map(Path, names)}
    return sorted(path for path in paths if path.is_absolute())
