import sys
from importlib import import_module
from typing import Any

from triton.backends.compiler import BaseBackend

from imbrex_triton.driver import Driver


class Compiler(BaseBackend):  # type: ignore[misc]
    @staticmethod
    def supports_target(target: Any) -> bool:
        """Claims a CPU if imbrex has been chosen, or if no other back end does.

        Inductor compiles in processes of its own, which know nothing of the choice.
        """
        if target.backend != "cpu":
            return False
        others = (each.compiler for each in import_module("triton.backends").backends.values())
        is_chosen = Driver.is_active() or "imbrex._triton.driver" in sys.modules
        return is_chosen or not any(other.supports_target(target) for other in others if other is not Compiler)

    def __new__(cls, target: Any) -> Any:
        return import_module("imbrex._triton.backend").Backend(target)


Compiler.__abstractmethods__ = frozenset()  # Triton looks for a class that has none
