"""Keeps the precision of matmuls: a module's own, else that of a `with` block, else PyTorch's switch.

Operators take it as a string: "" for PyTorch's switch, "highest", "high", "int8", or the format of FP8's gradients.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from imbrex import _torch_compat as compat
from imbrex._runtime.open_functions import has_function_begun, open_functions
from imbrex._runtime.steps import Step, setting

PRECISIONS = {"highest": "highest", "high": "high", "int8": "int8", "fp8": "e4m3"}
FP8_FORMATS = "e4m3", "e5m2"

_OF_FUNCTION = "imbrex_precision"  # An autograd.Function's context keeps its forward pass's under this name.


class _OfProcess:
    precision = ""


class _OfThread(threading.local):
    of_module = ""
    of_with: str | None = None  # The innermost `with` statement sets it.
    pass_of_with = -1  # That statement was entered in this backward pass.


_of_process, of_thread = _OfProcess(), _OfThread()


def checked_precision(caller: str, name: Any) -> str:
    if not isinstance(name, str) or name not in PRECISIONS:
        raise ValueError(f"{caller}: precision must be one of {', '.join(map(repr, PRECISIONS))}, but is {name!r}")
    return PRECISIONS[name]


def _precision_of_with() -> str:
    return _of_process.precision if of_thread.of_with is None else of_thread.of_with


def precision_of_caller() -> str:
    """Returns that of the `with` block. In a Function's backward pass, it is the one that its forward pass was in."""
    if compat.backward_pass_id() == of_thread.pass_of_with:
        name = _precision_of_with()
    else:
        name = getattr(compat.running_node(), _OF_FUNCTION, _precision_of_with())
    if has_function_begun():
        for context in open_functions():
            vars(context).setdefault(_OF_FUNCTION, name)
    return name


def current_precision() -> str:
    if of_thread.of_module:
        return of_thread.of_module
    return _precision_of_with() if torch.compiler.is_dynamo_compiling() else precision_of_caller()


def entering_block(name: str) -> list[Step]:
    return [setting(of_thread, "of_with", name), setting(of_thread, "pass_of_with", compat.backward_pass_id())]


@contextmanager
def in_this_thread(name: str) -> Iterator[None]:
    precision_of_caller()  # The open Functions note it now, since their recomputation enters this block by itself.
    before = of_thread.of_with, of_thread.pass_of_with
    try:
        of_thread.of_with, of_thread.pass_of_with = name, compat.backward_pass_id()
        yield
    finally:
        of_thread.of_with, of_thread.pass_of_with = before


def precision(name: str) -> AbstractContextManager[None]:
    """Inside it, this thread's products are in "highest", "high", "int8" or "fp8". Their backward pass follows.

    A model that was optimised with a precision keeps its own.
    """
    return in_this_thread(checked_precision("precision", name))


@contextmanager
def _in_all_threads(name: str) -> Iterator[None]:
    before, _of_process.precision = _of_process.precision, name
    try:
        yield
    finally:
        _of_process.precision = before


def fp8(gradients: str = "e4m3") -> AbstractContextManager[None]:
    """Inside it, the linear layers of an optimised model or of `imbrex.functional` multiply in FP8 on a Hopper GPU.

    Inputs and weights go to e4m3, and `gradients` to "e4m3" or "e5m2". Other devices keep their usual precision.
    It holds for all threads, since a checkpoint is computed again on one of autograd's.
    """
    if gradients not in FP8_FORMATS:
        raise ValueError(f"fp8: gradients must be 'e4m3' or 'e5m2', but is {gradients!r}")
    return _in_all_threads(gradients)


def switch_of(backend: str) -> str:
    """Returns what PyTorch's switch asks of the matmuls of "mkldnn", which is the CPU, or of "cuda".

    `set_float32_matmul_precision` and each `fp32_precision` that concerns them all end up in this setting.
    """
    return "high" if compat.fp32_precision_of(backend, "matmul") in ("tf32", "bf16") else "highest"


def for_native(name: str, device: torch.device) -> str:
    return name or switch_of("cuda" if device.type == "cuda" else "mkldnn")


def allows_high_precision(device: torch.device) -> bool:
    """Says whether a product of float32 on this device may now be computed in a narrower format, such as TF32."""
    return for_native(without_fp8(current_precision()), device) != "highest"


def without_fp8(name: str) -> str:
    """Returns the precision for a product that has no FP8 form."""
    return "" if name in FP8_FORMATS else name


@contextmanager
def matmul_precision(name: str) -> Iterator[None]:
    """Sets PyTorch's switch to "highest" or "high".

    It goes by each back end's own setting, since the older getter raises once a program has used one of those.
    """
    backends = [torch.backends.mkldnn.matmul, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = {"highest": "ieee", "high": "tf32"}[name]
        yield
    finally:
        for backend, value in zip(backends, before, strict=True):
            backend.fp32_precision = "none"  # If it only inherited its value, it has to go on inheriting.
            if backend.fp32_precision != value:
                backend.fp32_precision = value
