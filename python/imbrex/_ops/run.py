"""How an operator allocates and launches: on a CPU, on a GPU, or for shapes alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from imbrex._ops.layout import strides_like
from imbrex._runtime import pool
from imbrex._runtime.device_guard import device_guard


class Run:
    """What an operator's function allocates and launches with. Results have the first argument's type by default."""

    def __init__(self, first: Tensor) -> None:
        self.dtype, self._first = first.dtype, first

    def empty(
        self,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        is_gradient: bool = False,
    ) -> Tensor:
        return self._allocate(shape, strides, dtype or self.dtype, is_gradient)

    def empty_like(self, model: Tensor, dense_rows: bool = False) -> Tensor:
        return self.empty(model.shape, strides_like(model.shape, model, dense_rows=dense_rows), model.dtype)

    def _allocate(
        self, shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype, is_gradient: bool
    ) -> Tensor:
        return pool.empty(shape, strides, dtype, is_gradient)

    def __call__(self, kernel: Callable[..., Any], *args: Any) -> Any:
        return kernel(*args)


class _Unpooled(Run):
    """On the first argument's device, whose allocator has a cache of its own."""

    def _allocate(
        self, shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype, is_gradient: bool
    ) -> Tensor:
        if strides is None:
            return torch.empty(shape, dtype=dtype, device=self._first.device)
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._first.device)


class OnGpu(_Unpooled):
    def __call__(self, kernel: Callable[..., Any], *args: Any) -> Any:
        with device_guard(self._first.device):
            return kernel(*args)


class ShapesOnly(_Unpooled):
    def __call__(self, kernel: Callable[..., Any], *args: Any) -> None:
        pass
