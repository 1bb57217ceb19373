"""Builds generated C++ with the JIT."""

from dataclasses import replace
from pathlib import Path

from imbrex._jit import cache
from imbrex._jit.source import Source
from imbrex._jit.toolchain import Toolchain

# Triton's integers wrap, and its pointers may alias whatever their types.
_SEMANTICS = "-fwrapv", "-fno-strict-aliasing", "-fno-trapping-math", "-w"
# The loops are plain ones for the compiler to vectorise, so GCC must not move their work into branches first.
_NO_BRANCHES = "-fno-tree-sink", "-fno-tree-pre", "-fno-thread-jumps"
# Peeling keeps a reduction's partial results in registers.
_FOR_GCC = "-ftree-vectorize", "-fvect-cost-model=dynamic", "-fpeel-loops", *_NO_BRANCHES


def library_of(text: str, name: str, target: str) -> Path:
    toolchain = Toolchain.of(target)
    flags = *_SEMANTICS, *_FOR_GCC * toolchain.is_gcc, *["-mprefer-vector-width=512"] * (target == "avx512")
    source = Source(text, None, name, False, (), ())
    return cache.compiled(source, '#include "near/source"\n', replace(toolchain, flags=toolchain.flags + flags)).library
