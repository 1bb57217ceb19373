"""Runs a compiled kernel on tensors that are ready for it."""

import torch
from torch import Tensor

from imbrex._jit.build import Build
from imbrex._runtime import counters
from imbrex._runtime.gpu.device_guard import device_guard
from imbrex._runtime.precision import current_precision, for_native, without_fp8
from imbrex._runtime.target import clock, host_traits


def launch(build: Build, tensors: list[Tensor], values: list[float], seed: Tensor | None, device: torch.device) -> None:
    """Runs the kernel on `tensors`, which are the inputs and then the outputs."""
    precision = for_native(without_fp8(current_precision()), device) if build.multiplies else "highest"
    if device.type == "cpu" and not host_traits().has_device_memory:
        build.module.run(build.in_order(tensors), values, seed, None, precision)
    else:
        with device_guard(device) as gpu:
            build.module.run(build.in_order(tensors), values, seed, gpu, precision)


def launch_profiled(
    build: Build, tensors: list[Tensor], values: list[float], seed: Tensor | None, device: torch.device
) -> None:
    start = clock(device)
    launch(build, tensors, values, seed, device)
    counters.record_kernel([build.name], counters.Effort(1, clock(device) - start, 0, sum(t.nbytes for t in tensors)))
