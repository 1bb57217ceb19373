from importlib import import_module
from typing import Any

from triton.backends.compiler import BaseBackend


class Compiler(BaseBackend):  # type: ignore[misc]
    @staticmethod
    def supports_target(target: Any) -> bool:
        return bool(target.backend == "imbrex")

    def __new__(cls, target: Any) -> Any:
        return import_module("imbrex._triton.backend").Backend(target)


Compiler.__abstractmethods__ = frozenset()  # Triton looks for a class that has none
