"""Lists the back end under the name "cpu" too, by which `torch.compile` learns that a CPU can run Triton.

An entry point of that name would tell PyTorch so in every process, and would hide another back end for CPUs.
"""

import sys
from importlib import import_module
from typing import Any


class _Alias:
    """Stands for both the compiler and the driver. It claims nothing, since Triton refuses two claims."""

    @staticmethod
    def supports_target(target: Any) -> bool:
        return False

    @staticmethod
    def is_active() -> bool:
        return False

    def __new__(cls) -> Any:
        return import_module("imbrex.triton")._driver()


def register() -> None:
    registry = import_module("triton.backends")
    registry.backends.setdefault("cpu", registry.Backend(compiler=_Alias, driver=_Alias))


class _AfterDiscovery:
    """Finds no module, but is asked at each import. Triton has no other way to call a back end once it has its list."""

    def find_spec(self, *_: object) -> None:
        if hasattr(sys.modules.get("triton.backends"), "backends"):
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            register()


def register_after_discovery() -> None:
    sys.meta_path.insert(0, _AfterDiscovery())
