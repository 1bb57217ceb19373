"""Lays out the folder in which a kernel is compiled, and reads what the compiler says of the files in it.

The compiler reaches the library as `imbrex`, the kernel's own folder as `near`, and the user's other folders as
`include0` and so on. Those are links, because nvcc hands its arguments on through a shell, where no other path is safe.
Windows wants a privilege for links, so there the compiler gets the true paths, and its messages are translated.
"""

import os
import re
import sys
from pathlib import Path

from imbrex._jit.source import Source
from imbrex._runtime.native import native

LIBRARY = Path(native.__file__).parent
_HAS_LINKS = sys.platform != "win32"


class ScratchFolder:
    def __init__(self, path: Path, source: Source, module: str) -> None:
        self.path = path
        self.links = {"imbrex": LIBRARY} | {f"include{i}": folder for i, folder in enumerate(source.include_dirs)}
        if source.path is None:
            self._write("near/source", source.text)
        else:
            self.links["near"] = source.path.parent
        if _HAS_LINKS:
            for name, folder in self.links.items():
                (path / name).symlink_to(folder)
        elif source.path is not None:
            self._write(f"near/{source.path.name}", f'#include "{source.path.as_posix()}"\n')
        (path / "module.cpp").write_bytes(os.fsencode(module))

    def _write(self, name: str, text: str) -> None:
        (self.path / name).parent.mkdir()
        (self.path / name).write_bytes(text.encode())

    def true_path(self, file: str) -> Path:
        first, _, rest = file.partition("/")
        return self.links[first] / rest if first in self.links else self.path / file

    def include_flags(self) -> list[str]:
        names = "imbrex/include", ".", *(name for name in self.links if name.startswith("include"))
        return [f"-I{name if _HAS_LINKS or name == '.' else self.true_path(name).as_posix()}" for name in names]

    def with_short_names(self, output: str) -> str:
        """Returns a compiler's output as it would be with links."""
        if _HAS_LINKS:
            return output
        output = output.replace("\\", "/")
        for name, folder in sorted(self.links.items(), key=lambda link: -len(link[1].parts)):
            output = output.replace(f"{folder.as_posix()}/", f"{name}/")
        return output

    def dependencies(self) -> list[Path]:
        """Returns the files outside this folder that the compiler has read."""
        rule = re.sub(r"\\\r?\n", " ", os.fsdecode((self.path / "module.d").read_bytes())).partition(": ")[2]
        names = (re.sub(r"\\([ \t#])|\$(\$)", r"\1\2", word) for word in re.findall(r"(?:\\[ \t]|\S)+", rule))
        paths = {self.true_path(Path(name).as_posix()) for name in names}
        return sorted(path for path in paths if not path.is_relative_to(self.path))
