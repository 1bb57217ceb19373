"""Compiles users' own kernels."""

import os
from collections.abc import Iterable, Sequence

from imbrex._jit.kernel import Kernel
from imbrex._jit.modifier import ScoreModifier
from imbrex._jit.source import Source


def jit(
    source: str | os.PathLike[str],
    name: str | None = None,
    *,
    sizes: Iterable[Sequence[int]] = (),
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    flags: Iterable[str] = (),
) -> Kernel:
    """Returns a kernel in the tile language as a function of tensors. It is compiled at its first call on each target.

    source: C++ text, or the path of a file.
    name: that of the kernel's struct, if the source has several.
    sizes: candidates for its template arguments. The fastest is found for each class of shapes, and remembered.
    """
    found = Source.find(source, name, include_dirs, flags)
    return (ScoreModifier if found.modifies_scores else Kernel)(found, sizes)
