"""Reads a user's source, and writes the few lines that make a module of it."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_KERNEL = re.compile(r"\b(?:struct|class)\s+(\w+)[\w\s]*:[^{;]*?\b(Map|Rows|Epilogue|Grid|Scores)\b")
MOST_KEYWORDS = 64


@dataclass(frozen=True)
class Source:
    text: str
    path: Path | None
    name: str
    modifies_scores: bool
    include_dirs: tuple[Path, ...]
    flags: tuple[str, ...]

    @staticmethod
    def find(
        source: str | os.PathLike[str],
        name: str | None,
        include_dirs: Iterable[str | os.PathLike[str]],
        flags: Iterable[str],
    ) -> "Source":
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"a kernel's source must be text or a path, but is {type(source).__name__}")
        if isinstance(flags, str) or isinstance(include_dirs, str | os.PathLike):
            raise TypeError("flags and include_dirs must be lists")
        is_text = isinstance(source, str) and "{" in source and not os.path.isfile(source)  # noqa: PTH113
        path = None if is_text else Path(source).expanduser().absolute()
        text = str(source) if path is None else path.read_text("utf-8-sig", errors="replace")
        bases = dict(_KERNEL.findall(_COMMENT.sub("", text)))
        if name is None and len(bases) != 1:
            raise ValueError(
                f"the source has several kernels, so name one: {', '.join(bases)}"
                if bases
                else "the source has no struct that derives from Map, Rows, Epilogue, Scores or Grid"
            )
        name = next(iter(bases)) if name is None else name
        if not all(map(_NAME.fullmatch, name.split("::"))):
            raise ValueError(f"a kernel's name must be that of a C++ struct, but is {name!r}")
        folders = tuple(Path(folder).expanduser().absolute() for folder in include_dirs)
        return Source(text, path, name, bases.get(name.split("::")[-1]) == "Scores", folders, tuple(flags))

    def module(self, sizes: Sequence[int], keywords: Sequence[str], wanted: Sequence[int] = ()) -> str:
        """Returns C++ that binds the kernel, or the backward pass of a Map for the operands numbered `wanted`.

        The user's file is reached through the link `near`, so that no compiler's command holds its path.
        """
        if len(keywords) > MOST_KEYWORDS or not all(map(_NAME.fullmatch, keywords)):
            raise TypeError(f"{self.name}: keywords must be the names of its members, but are {', '.join(keywords)}")
        file = "near/" + (self.path.name if self.path else "source")
        if "\n" in file or ('"' in file and ">" in file):
            raise ValueError(f"C++ cannot include a file named {file.removeprefix('near/')!r}")
        assignments = [
            f"    if constexpr (requires {{ body.{keyword}; }}) {{\n"
            f'      imbrex::jit::assign(body.{keyword}, request.values[{number}], "{keyword}");\n'
            f"      request.known |= 1ULL << {number};\n"
            "    }"
            for number, keyword in enumerate(keywords)
        ]
        arguments = f"<{', '.join(map(str, sizes))}>" if sizes else ""
        bound = f"imbrex::jit::backward_of<{', '.join(map(str, wanted))}>(body)" if wanted else "body"
        lines = [
            *['#include "jit/gradient.h"'] * bool(wanted),
            '#include "jit/prelude.h"',
            f"#include <{file}>" if '"' in file else f'#include "{file}"',
            "void imbrex_kernel(imbrex::jit::Request& request, imbrex::Failure& failure) {",
            "  const auto with_members = [&](auto body) {",
            *assignments,
            f"    return imbrex::bind({bound});",
            "  };",
            f"  imbrex::jit::answer(request, failure, [&] {{ return with_members(::{self.name}{arguments}{{}}); }});",
            "}\n",
        ]
        return "\n".join(lines)
