"""Connects the native library to the running PyTorch."""

import ctypes
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

native: Any = importlib.import_module("imbrex._native")

IS_OFF = os.environ.get("IMBREX_DISABLE", "").lower() not in ("", "0", "false", "no", "off")

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _connect() -> None:
    library = ctypes.CDLL(torch._C.__file__)  # a look-up here also searches the libraries that it loaded
    try:
        functions = library.torch_parallel_for, library.torch_get_num_threads
        native.connect(torch.Tensor, *(ctypes.cast(function, ctypes.c_void_p).value for function in functions))
    except AttributeError as error:
        raise ImportError(f"imbrex needs PyTorch 2.11 or later, but found {torch.__version__}") from error


def allows_high_precision(device: torch.device) -> bool:
    """`set_float32_matmul_precision` and each `fp32_precision` that concerns the device all end up in this setting."""
    backend = "cuda" if device.type == "cuda" else "mkldnn"
    return torch._C._get_fp32_precision_getter(backend, "matmul") in ("tf32", "bf16")


def constant_when_traced(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def target() -> str:
    """The name of the target that runs CPU tensors: the fastest, or the one that IMBREX_TARGET names.

    It is "off" under IMBREX_DISABLE.
    """
    return "off" if IS_OFF else str(native.target())


if not IS_OFF:
    _connect()
