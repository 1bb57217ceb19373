"""The precision of products: a module's own, else that of a `with` block, else PyTorch's switch.

Operators take it as a string: "" for PyTorch's switch, "highest", "high", "int8", or the format of FP8's gradients.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from imbrex import _torch_compat as compat

PRECISIONS = {"highest": "highest", "high": "high", "int8": "int8", "fp8": "e4m3"}
FP8_FORMATS = "e4m3", "e5m2"


class _OfProcess:
    precision = ""


class _OfThread(threading.local):
    of_module = ""
    of_block: str | None = None

    def __init__(self) -> None:
        # The autograd nodes that were made in each `with` block, by number, for a checkpoint that is computed again.
        self.blocks: deque[tuple[range, str]] = deque(maxlen=1024)


_of_process, of_thread = _OfProcess(), _OfThread()


def checked_precision(caller: str, name: Any) -> str:
    if not isinstance(name, str) or name not in PRECISIONS:
        raise ValueError(f"{caller}: precision must be one of {', '.join(map(repr, PRECISIONS))}, but is {name!r}")
    return PRECISIONS[name]


def precision_of_forward_pass() -> str | None:
    """In a backward pass, that of the `with` block in which the running node was made."""
    if not of_thread.blocks or (node := compat.running_node()) is None:
        return None
    number = compat.node_number(node)
    return next((name for numbers, name in of_thread.blocks if number in numbers), None)  # inner ones ended first


def current_precision() -> str:
    if of_thread.of_module:
        return of_thread.of_module
    if of_thread.of_block is not None:
        return of_thread.of_block
    if torch.compiler.is_dynamo_compiling() or not of_thread.blocks:
        return _of_process.precision
    return precision_of_forward_pass() or _of_process.precision


@contextmanager
def in_this_thread(name: str) -> Iterator[None]:
    before, first = of_thread.of_block, compat.next_node_number()
    is_repeated = compat.top_saved_tensors_hooks(True) is not None  # a recomputation enters it again by itself
    try:
        of_thread.of_block = name
        yield
    finally:
        of_thread.of_block = before
        if not is_repeated and (numbers := range(first, compat.next_node_number())):
            of_thread.blocks.append((numbers, name))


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
    """What PyTorch's switch asks of the products of "mkldnn", which is the CPU, or of "cuda".

    `set_float32_matmul_precision` and each `fp32_precision` that concerns them all end up in this setting.
    """
    return "high" if compat.fp32_precision_of(backend, "matmul") in ("tf32", "bf16") else "highest"


def for_native(name: str, device: torch.device) -> str:
    return name or switch_of("cuda" if device.type == "cuda" else "mkldnn")


def allows_high_precision(device: torch.device) -> bool:
    return for_native("", device) == "high"


def without_fp8(name: str) -> str:
    """For the products that have no FP8 form."""
    return "" if name in FP8_FORMATS else name


@contextmanager
def matmul_precision(name: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
