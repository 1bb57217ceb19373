import os
from importlib import import_module
from typing import Any

from triton.backends.driver import DriverBase

from imbrex_triton import cpu_name


class Driver(DriverBase):  # type: ignore[misc]
    @classmethod
    def is_active(cls) -> bool:
        """Is true only on request, since Triton refuses to start with two active drivers."""
        return os.environ.get("TRITON_DEFAULT_BACKEND") == "imbrex"

    def __new__(cls) -> Any:
        return import_module("imbrex.triton")._driver()


Driver.__abstractmethods__ = frozenset()  # Triton looks for a class that has none

if Driver.is_active():
    cpu_name.register_after_discovery()
