"""Connects the native library to the running PyTorch, or switches imbrex off if that PyTorch does not suit."""

import ctypes
import importlib
import os
import re
import sys
import warnings
from typing import Any

import torch

from imbrex import _torch_compat as compat

native: Any = importlib.import_module("imbrex._native")


@compat.constant_when_traced
def is_forced() -> bool:
    """Says whether IMBREX_FORCE is 1."""
    return bool(native.is_forced())


def _connect() -> str:
    """Gives the library PyTorch's tensor types and thread pool. Returns the reason if that fails, or else ""."""
    if compat.missing:
        return f"it lacks {', '.join(compat.missing)}"
    # A look-up in the extension also searches the libraries that it loaded, except on Windows.
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else compat.extension_path)
    try:
        functions = library.torch_parallel_for, library.torch_get_num_threads
        addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in functions)
        native.connect(torch.Tensor, torch.nn.Parameter, *addresses)
    except (AttributeError, RuntimeError) as error:
        return str(error)
    return ""


PARAMETER_TYPES: set[type] = {torch.nn.Parameter}  # Graphs and plans take parameters of just these classes.


def add_parameter_type(kind: type) -> None:
    """Admits a library's subclass of `Parameter`, whose memory holds its elements in the usual way."""
    PARAMETER_TYPES.add(kind)
    native.add_parameter_type(kind)


def unsuited_pytorch(cause: str) -> str:
    last = ".".join(map(str, compat.LAST_TESTED))
    return f"imbrex works with PyTorch 2.11 to {last}, and {torch.__version__} does not suit it: {cause}"


def _why_off() -> str:
    if os.environ.get("IMBREX_DISABLE", "").lower() not in ("", "0", "false", "no", "off"):
        return "IMBREX_DISABLE is set"
    if cause := _connect():
        warnings.warn(f"{unsuited_pytorch(cause)}. Stock PyTorch takes every call", stacklevel=2)
        return unsuited_pytorch(cause)
    return ""


def _resident_share() -> float:
    share = os.environ.get("IMBREX_RESIDENT_SHARE", "").strip() or "0.25"
    if not re.fullmatch(r"0|0?\.\d+", share):
        raise ValueError(f"IMBREX_RESIDENT_SHARE must be a number from 0 to under 1, as 0.25, but is {share!r}")
    return float(share)


RESIDENT_SHARE = _resident_share()  # Packed weights take at most so much of the free memory.
native.set_resident_share(RESIDENT_SHARE)
WHY_OFF = _why_off()
IS_OFF = bool(WHY_OFF)
