"""Lets code run around the import of a module, whenever the program gets to that."""

import sys
from collections.abc import Callable, Collection
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# It is given a module, and the function that runs the module's code, which it has to call.
Watcher = Callable[[ModuleType, Callable[[], None]], None]


class _Loader:
    """Hands a module back to its own loader, and lets the watcher run that."""

    def __init__(self, own: Any, watcher: Watcher) -> None:
        self._own, self._watcher = own, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._own
        self._watcher(module, partial(self._own.exec_module, module))


class _Finder:
    """Stands first in `sys.meta_path`, and leaves the search itself to the other finders."""

    def __init__(self, names: Collection[str], watcher: Watcher) -> None:
        self._names, self._watcher = names, watcher

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None and spec.origin is not None:
            spec.loader = _Loader(spec.loader, self._watcher)  # type: ignore[assignment]
        return spec


def watch(names: Collection[str], watcher: Watcher) -> None:
    sys.meta_path.insert(0, _Finder(names, watcher))
