"""Allocates an operator's results and launches its native calls: on a CPU, on a GPU, or for shapes alone."""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from imbrex._dispatch.strides import strides_like
from imbrex._runtime import pool
from imbrex._runtime.gpu.device_guard import device_guard
from imbrex._runtime.native import native


class Run:
    """Allocates from the pool and launches on the host. Instances are shared, and so are never changed.

    dtype: the type of results by default, which is that of the operator's first argument.
    precision: that of matmuls, as `native.call` takes it.
    counts: a `native.PrecisionCounts` that the calls add to, for a profile.
    """

    has_data = True  # Otherwise the tensors only have shapes, and a call does nothing.

    def __init__(self, dtype: torch.dtype, precision: str = "highest", counts: Any = None) -> None:
        self.dtype, self.precision, self.counts = dtype, precision, counts

    def at(self, precision: str) -> "Run":
        """Returns the same run at another precision."""
        other = copy.copy(self)
        other.precision = precision
        return other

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

    def __call__(self, operator: str, /, **arguments: Any) -> Any:
        """Calls an operator of the native table, whose parameters src/ops/table_*.cpp list.

        The arguments are data: tensors, None, bools, numbers, strings, and lists of those.
        """
        return native.call(operator, arguments, None, self.precision, self.counts)


on_cpu = cache(Run)


class _Unpooled(Run):
    """Allocates on the first argument's device, whose allocator has a cache of its own."""

    def __init__(self, first: Tensor, precision: str, counts: Any = None) -> None:
        super().__init__(first.dtype, precision, counts)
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
    def __call__(self, operator: str, /, **arguments: Any) -> Any:
        with device_guard(self._device) as device:
            return native.call(operator, arguments, device, self.precision, self.counts)


class ShapesOnly(_Unpooled):
    has_data = False

    def __call__(self, operator: str, /, **arguments: Any) -> None:
        pass
