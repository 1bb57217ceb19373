"""Asks the target of each device what it can do."""

import time
from functools import cache
from typing import Any, NamedTuple

import torch

from imbrex._runtime.native import IS_OFF, native
from imbrex._torch_compat import constant_when_traced

CPU = torch.device("cpu")


class Traits(NamedTuple):
    has_device_memory: bool = False  # It is a GPU, or a simulated one, which takes CPU tensors.
    takes_16_bit_floats: bool = True
    is_modelled: bool = False
    largest_head: int = 0  # Zero means that an attention head may have any size.
    has_cpu_kernels: bool = True  # It has the kernels for quantised weights and the delta rule.


def target() -> str:
    """Returns the name of the target that runs CPU tensors: the fastest, or the one that IMBREX_TARGET names.

    It is "off" under IMBREX_DISABLE.
    """
    return "off" if IS_OFF else str(native.target())


def traits_of(device: Any) -> Traits:
    """Asks the target of a `native.Device`, or the host's if that is None."""
    found = native.target_traits(device)
    return Traits(*(getattr(found, name) for name in Traits._fields))


@cache
def host_traits() -> Traits:
    return Traits() if IS_OFF else traits_of(None)


@cache
def is_unusual_host() -> bool:
    """Says whether imbrex is off, or CPU tensors run on a target that has limits or needs a device guard."""
    return IS_OFF or host_traits() != Traits()


@constant_when_traced
def takes_16_bit_floats(device: torch.device) -> bool:
    return device.type == "cuda" or host_traits().takes_16_bit_floats


@constant_when_traced
def has_cpu_kernels(device: torch.device) -> bool:
    return device.type == "cpu" and host_traits().has_cpu_kernels


@constant_when_traced
def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and host_traits().has_device_memory)


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(native.target())


def clock(device: torch.device) -> float:
    """Returns the time in seconds, for a profile. It waits for a GPU to finish, which nothing else in imbrex does."""
    if host_traits().is_modelled:
        return float(native.modelled_seconds())
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(device).synchronize()
    return time.perf_counter()
