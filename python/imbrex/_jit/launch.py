"""Runs a compiled kernel on tensors that are ready for it."""

import torch
from torch import Tensor

from imbrex._jit.build import Build
from imbrex._ops.operator import clock
from imbrex._runtime.device_guard import IS_SIMULATED, device_guard
from imbrex._runtime.native import allows_high_precision, native
from imbrex._tools import profile as _profile


def launch(build: Build, tensors: list[Tensor], values: list[float], seed: Tensor | None, device: torch.device) -> None:
    """`tensors` are the inputs and then the outputs."""
    if build.multiplies:
        native.allow_high_precision(allows_high_precision(device))
    if device.type == "cpu" and not IS_SIMULATED:
        build.module.run(build.in_order(tensors), values, seed)
    else:
        with device_guard(device):
            build.module.run(build.in_order(tensors), values, seed)


def launch_profiled(
    build: Build, tensors: list[Tensor], values: list[float], seed: Tensor | None, device: torch.device
) -> None:
    start = clock(device)
    launch(build, tensors, values, seed, device)
    _profile.record_kernel([build.name], _profile.Effort(1, clock(device) - start, 0, sum(t.nbytes for t in tensors)))
