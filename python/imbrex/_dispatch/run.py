"""How an operator allocates and launches: on a CPU, on a GPU, or for shapes alone."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Final

import torch
from torch import Tensor

from imbrex._dispatch.strides import strides_like
from imbrex._runtime import pool
from imbrex._runtime.gpu.device_guard import device_guard


class Run:
    """What an operator's function allocates and launches with. Results have the first argument's type by default."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype: Final = dtype  # a CPU's instances are shared

    def empty(
        self,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        is_gradient: bool = False,
    ) -> Tensor:
        return pool.empty(shape, strides, dtype or self.dtype, is_gradient)

    def empty_like(self, model: Tensor, dense_rows: bool = False) -> Tensor:
        return self.empty(model.shape, strides_like(model.shape, model, dense_rows=dense_rows), model.dtype)

    def __call__(self, kernel: Callable[..., Any], *args: Any) -> Any:
        return kernel(*args)


on_cpu = cache(Run)


class _Unpooled(Run):
    """On the first argument's device, whose allocator has a cache of its own."""

    def __init__(self, first: Tensor) -> None:
        super().__init__(first.dtype)
        self._device = first.device

    def empty(
        self,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        is_gradient: bool = False,
    ) -> Tensor:
        if strides is None:
            return torch.empty(shape, dtype=dtype or self.dtype, device=self._device)
        return torch.empty_strided(shape, strides, dtype=dtype or self.dtype, device=self._device)


class OnGpu(_Unpooled):
    def __call__(self, kernel: Callable[..., Any], *args: Any) -> Any:
        with device_guard(self._device):
            return kernel(*args)


class ShapesOnly(_Unpooled):
    def __call__(self, kernel: Callable[..., Any], *args: Any) -> None:
        pass
