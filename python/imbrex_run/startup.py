"""Enables imbrex as soon as a process has imported PyTorch. Until then it costs one look at each import's name."""

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from imbrex_run import environment


def _enable() -> None:
    __import__("imbrex._launched", fromlist=["start"]).start()


class _Finder:
    """Watches the import of PyTorch, and leaves the search itself to the other finders.

    imbrex imports PyTorch too. If the program begins with `import imbrex`, it is that import whose end counts.
    """

    def __init__(self) -> None:
        self._has_begun = False

    def find_spec(self, name: str, path: None, target: None = None) -> ModuleSpec | None:
        if name not in ("torch", "imbrex") or self._has_begun:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # type: ignore[arg-type]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None and spec.origin is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def run_import(self, loader: object, module: ModuleType) -> None:
        is_outermost, self._has_begun = not self._has_begun, True
        try:
            loader.exec_module(module)  # type: ignore[attr-defined]
        except BaseException:
            self._has_begun = not is_outermost  # The program may try again.
            raise
        if is_outermost:
            _enable()


class _Loader:
    """Hands a module back to its own loader, and lets the finder run that."""

    def __init__(self, own: object, finder: _Finder) -> None:
        self._own, self._finder = own, finder

    def __getattr__(self, name: str) -> object:
        return getattr(self._own, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._own  # type: ignore[assignment, union-attr]
        self._finder.run_import(self._own, module)


def start() -> None:
    if environment.OPTIONS not in os.environ:
        return
    if environment.PROFILE in os.environ:
        from imbrex_run import report

        report.print_at_exit_if_outermost()
    if "torch" in sys.modules:  # The user's own sitecustomize has imported it.
        _enable()
    else:
        sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
