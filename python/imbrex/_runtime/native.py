"""Connects the native library to the running PyTorch."""

import ctypes
import importlib
import os
from typing import Any

import torch

from imbrex._torch_compat import constant_when_traced, extension_path

native: Any = importlib.import_module("imbrex._native")

IS_OFF = os.environ.get("IMBREX_DISABLE", "").lower() not in ("", "0", "false", "no", "off")


@constant_when_traced
def is_forced() -> bool:
    """Whether IMBREX_FORCE is 1."""
    return bool(native.is_forced())


def _connect() -> None:
    library = ctypes.CDLL(extension_path)  # a look-up here also searches the libraries that it loaded
    try:
        functions = library.torch_parallel_for, library.torch_get_num_threads
        addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in functions)
        native.connect(torch.Tensor, torch.nn.Parameter, *addresses)
    except AttributeError as error:
        raise ImportError(f"imbrex needs PyTorch 2.11 or later, but found {torch.__version__}") from error


if not IS_OFF:
    _connect()
