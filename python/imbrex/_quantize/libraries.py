"""Connects quantised weights to Transformers and PEFT, once the program imports those. Both are optional and slow."""

import importlib
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# When a module on the left has been imported, `connect` of the module on the right is called with it.
_CONNECTIONS = {
    "transformers.modeling_utils": "imbrex._quantize.pretrained",
    "transformers.generation.utils": "imbrex._token_choice",
    "peft.tuners.tuners_utils": "imbrex._quantize.merging",
    "bitsandbytes.nn.modules": "imbrex._quantize.bitsandbytes_layers",
}


def _connect(module: ModuleType) -> None:
    try:
        importlib.import_module(_CONNECTIONS[module.__name__]).connect(module)
    except (AttributeError, ImportError) as error:  # Another release of the library must still be usable.
        warnings.warn(f"imbrex: this {module.__name__} cannot save or load quantised models: {error}", stacklevel=2)


class _Loader:
    """Runs a module with its own loader, and then connects it."""

    def __init__(self, own: Any) -> None:
        self._own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._own
        self._own.exec_module(module)
        _connect(module)


class _Finder:
    """Stands first in `sys.meta_path`, and leaves the search itself to the other finders."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _CONNECTIONS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def connect_when_imported() -> None:
    sys.meta_path.insert(0, _Finder())
    for name in _CONNECTIONS:
        if (module := sys.modules.get(name)) is not None:
            _connect(module)
