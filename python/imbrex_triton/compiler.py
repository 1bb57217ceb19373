import sys
from importlib import import_module
from typing import Any

from triton.backends.compiler import BaseBackend

from imbrex_triton.driver import Driver


class Compiler(BaseBackend):  # type: ignore[misc]
    @staticmethod
    def supports_target(target: Any) -> bool:
        """Claims a CPU only once imbrex has been chosen, since another back end for CPUs may be installed."""
        return target.backend == "cpu" and (Driver.is_active() or "imbrex._triton.driver" in sys.modules)

    def __new__(cls, target: Any) -> Any:
        return import_module("imbrex._triton.backend").Backend(target)


Compiler.__abstractmethods__ = frozenset()  # Triton looks for a class that has none
