"""Finds the target that a call's arguments ask for, and says what is wrong with them."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from imbrex._runtime.native import native

MOST_DIMENSIONS = 8


def target_of(device: torch.device, kernel: str) -> str:
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        return "sm_{}{}".format(*capability) + "a" * (capability in ((9, 0), (10, 0)))
    if device.type != "cpu":
        raise TypeError(f"{kernel} cannot run on the device {device.type}")
    return str(native.target())


def check_arguments(kernel: str, inputs: Sequence[Any], out: Any, seed: Any, members: Mapping[str, Any]) -> None:
    """Raises a TypeError that names a wrong argument. It runs only after a call has failed, so good calls stay fast."""

    def refuse(reason: str) -> TypeError:
        error = TypeError(f"{kernel}: {reason}")
        error.__suppress_context__ = True
        return error

    if not inputs and out is None:
        raise refuse("it needs its input tensors, or out=")
    named = {f"argument {number}": value for number, value in enumerate(inputs)}
    named |= {f"out[{number}]": value for number, value in enumerate(out or ()) if not isinstance(value, list | tuple)}
    named |= {} if seed is None else {"seed": seed}
    for name, value in named.items():
        if not isinstance(value, Tensor):
            hint = " (members go by keyword)" if isinstance(value, Real) and name.startswith("argument") else ""
            raise refuse(f"{name} must be a tensor, but is {type(value).__name__}{hint}")
        if value.device != (device := next(iter(named.values())).device):
            raise refuse(f"{name} is on {value.device}, but the first tensor is on {device}")
        if value.layout != torch.strided or value.is_nested or value.dim() > MOST_DIMENSIONS:
            raise refuse(f"{name} must be a dense tensor of at most {MOST_DIMENSIONS} dimensions")
    for name, value in members.items():
        if not isinstance(value, Real):
            raise refuse(f"{name} must be a number, but is {type(value).__name__}")
