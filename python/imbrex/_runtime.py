"""Connects the native library to the running PyTorch."""

import ctypes
import importlib
from typing import Any

import torch

native: Any = importlib.import_module("imbrex._native")


def _connect() -> None:
    library = ctypes.CDLL(torch._C.__file__)  # a look-up here also searches the libraries that it loaded
    try:
        functions = library.torch_parallel_for, library.torch_get_num_threads
        native.connect(torch.Tensor, *(ctypes.cast(function, ctypes.c_void_p).value for function in functions))
    except AttributeError as error:
        raise ImportError(f"imbrex needs PyTorch 2.11 or later, but found {torch.__version__}") from error


def target() -> str:
    """The name of the target that runs CPU tensors: the fastest, or the one that IMBREX_TARGET names."""
    return str(native.target())


_connect()
