"""Implements Triton's interface for a device."""

import sys
import time
from types import SimpleNamespace
from typing import Any

import torch
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase

from imbrex._runtime.native import IS_OFF, WHY_OFF, native
from imbrex._runtime.target import CPU, host_traits, target
from imbrex._triton.build import library_of
from imbrex._triton.launcher import Launcher
from imbrex._triton.targets import target_named
from imbrex._triton.tuning import Timer, time_once

_CACHE_BYTES = 32 << 20  # `do_bench` overwrites so many bytes before each run.


class _Event:
    def __init__(self, enable_timing: bool = True) -> None:
        self.seconds = 0.0

    def record(self) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return (end.seconds - self.seconds) * 1e3


class _Utilities:
    def get_device_properties(self, device: object) -> dict[str, int]:
        """Describes the CPU. A thread stands for a multiprocessor, with no limit on registers or shared memory."""
        limits = {"max_shared_mem": 1 << 30, "max_num_regs": 1 << 16, "warpSize": 32}
        return limits | {"multiprocessor_count": torch.get_num_threads()}

    def load_binary(self, name: str, source: bytes, shared: int, device: object) -> tuple[Any, ...]:
        """Returns the module, its function, its registers and spills, and the most threads that it takes."""
        module = native.TritonModule(str(library_of(source.decode(), name, target())), name)
        return module, module, 1, 0, sys.maxsize

    def unload_module(self, module: object) -> None:
        pass


class Driver(DriverBase):  # type: ignore[misc]
    launcher_cls = Launcher
    utils = _Utilities()

    def __init__(self) -> None:
        if IS_OFF:
            raise RuntimeError(f"imbrex cannot run Triton kernels, since {WHY_OFF}")
        if host_traits().has_device_memory:
            raise RuntimeError(f"imbrex runs Triton kernels on CPUs, checked and sim-sunway, but not on {target()}")

    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_current_target(self) -> Any:
        """Names the target "cpu", since libraries take that name for a PyTorch device."""
        return GPUTarget("cpu", target(), 32)

    def get_current_device(self) -> str:
        """Returns "cpu". Triton keeps compiled kernels by this key, so it must not be a GPU's number."""
        return "cpu"

    def get_current_stream(self, device: object) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return CPU

    def map_python_to_cpp_type(self, type: str) -> str:
        raise NotImplementedError("imbrex does not compile Triton kernels ahead of time")

    def get_benchmarker(self) -> Any:
        """Returns the autotuner's timer.

        One run is enough where times are modelled, or mean nothing as on `checked`.
        """
        own = target_named(target())
        return time_once if own.is_modelled or own.checks_accesses else Timer()

    def get_device_interface(self) -> SimpleNamespace:
        return SimpleNamespace(Event=_Event, synchronize=lambda: None, current_device=self.get_current_device)

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.zeros(_CACHE_BYTES, dtype=torch.uint8)

    def clear_cache(self, cache: torch.Tensor) -> None:
        cache.add_(1)
