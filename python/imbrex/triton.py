"""Runs Triton kernels on CPU tensors. docs/guide/triton.md is the manual."""

import importlib
from typing import Any

from imbrex_triton import cpu_name

from imbrex._torch_compat import forget_what_triton_supports

RELEASES = "3.6", "3.7", "3.8", "3.9"


def _driver() -> Any:
    try:
        version = importlib.import_module("triton").__version__
    except ModuleNotFoundError as error:
        raise ImportError("imbrex.triton needs Triton: pip install 'imbrex[triton]'") from error
    if ".".join(version.split(".")[:2]) not in RELEASES:
        raise ImportError(f"imbrex.triton works with Triton {RELEASES[0]} to {RELEASES[-1]}, but found {version}")
    return importlib.import_module("imbrex._triton.driver").Driver()


def enable() -> None:
    """Makes imbrex Triton's back end in this process, as TRITON_DEFAULT_BACKEND=imbrex does."""
    driver, triton = _driver(), importlib.import_module("triton")
    plugin = (importlib.import_module(f"imbrex_triton.{name}") for name in ("compiler", "driver"))
    backend = triton.backends.Backend(next(plugin).Compiler, next(plugin).Driver)
    triton.backends.backends.setdefault("imbrex", backend)  # TRITON_BACKENDS_IN_TREE would leave it out.
    triton.runtime.driver.set_active(driver)
    cpu_name.register()
    forget_what_triton_supports()
