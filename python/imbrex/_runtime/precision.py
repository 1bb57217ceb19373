"""The precision of products: a module's own, else that of a `with` block, else PyTorch's switch.

Operators take it as a string: "" for PyTorch's switch, "highest", "high", "int8", or the format of FP8's gradients.
"""

import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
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
    pass_of_block = -1  # the backward pass in which that block was entered

    def __init__(self) -> None:
        # The autograd nodes that were made in each `with` block, by number, for a checkpoint that is computed again.
        self.blocks: deque[tuple[range, str]] = deque(maxlen=1024)
        self.open_blocks: list[tuple[range, str]] = []


_of_process, of_thread = _OfProcess(), _OfThread()


def checked_precision(caller: str, name: Any) -> str:
    if not isinstance(name, str) or name not in PRECISIONS:
        raise ValueError(f"{caller}: precision must be one of {', '.join(map(repr, PRECISIONS))}, but is {name!r}")
    return PRECISIONS[name]


def precision_of_caller() -> str:
    return _of_process.precision if of_thread.of_block is None else of_thread.of_block


def precision_of_forward_pass() -> str:
    """In a backward pass, that of the `with` block in which the running node was made. Otherwise the caller's."""
    if compat.backward_pass_id() == of_thread.pass_of_block or (node := compat.running_node()) is None:
        return precision_of_caller()
    number, inner_first = compat.node_number(node), chain(of_thread.blocks, reversed(of_thread.open_blocks))
    return next((name for numbers, name in inner_first if number in numbers), _of_process.precision)


def current_precision() -> str:
    if of_thread.of_module:
        return of_thread.of_module
    return precision_of_caller() if torch.compiler.is_dynamo_compiling() else precision_of_forward_pass()


def _is_in_checkpoint() -> bool:
    hooks = compat.top_saved_tensors_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


@contextmanager
def in_this_thread(name: str) -> Iterator[None]:
    before, first = (of_thread.of_block, of_thread.pass_of_block, of_thread.open_blocks), compat.next_node_number()
    is_repeated = _is_in_checkpoint()  # a recomputation enters it again by itself
    try:
        of_thread.of_block, of_thread.pass_of_block = name, compat.backward_pass_id()
        if not is_repeated:
            of_thread.open_blocks = [*of_thread.open_blocks, (range(first, sys.maxsize), name)]
        yield
    finally:
        of_thread.of_block, of_thread.pass_of_block, of_thread.open_blocks = before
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
