"""Connects imbrex to other libraries once the program imports those. They are optional, and slow to import."""

import importlib
import sys
import warnings
from collections.abc import Callable
from types import ModuleType

from imbrex_run import imports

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
        warnings.warn(f"imbrex: cannot connect to this release of {module.__name__}: {error}", stacklevel=2)


def _connect_after(module: ModuleType, execute: Callable[[], None]) -> None:
    execute()
    _connect(module)


def connect_when_imported() -> None:
    imports.watch(_CONNECTIONS, _connect_after)
    for name in _CONNECTIONS:
        if (module := sys.modules.get(name)) is not None:
            _connect(module)
