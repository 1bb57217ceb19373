"""Holds one compiled form of a kernel, and makes the outputs that a call of it needs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from imbrex._dispatch.strides import broadcast
from imbrex._jit import cache
from imbrex._jit.source import Source
from imbrex._jit.toolchain import Toolchain
from imbrex._runtime import pool as _pool
from imbrex._runtime.native import IS_OFF, WHY_OFF, native

Role, Schedule = native.Role, native.Schedule
Shape = Sequence[int]


class Build:
    def __init__(
        self, source: Source, target: str, sizes: Sequence[int], keywords: Sequence[str], wanted: Sequence[int] = ()
    ) -> None:
        """Compiles the kernel. If `wanted` numbers some operands of a Map, it compiles their gradients instead."""
        if IS_OFF:
            raise RuntimeError(f"{source.name} cannot run, since {WHY_OFF}. Stock PyTorch has no such kernel")
        self.name = source.name
        self.library, self.sources = cache.compiled(
            source, source.module(sizes, keywords, wanted), Toolchain.of(target)
        )
        self.module = module = native.KernelModule(str(self.library), source.name, len(keywords))
        self.schedule, self.draws = module.schedule, module.draws
        self.multiplies = self.schedule in (Schedule.gemm, Schedule.grid)
        self.unknown = [keyword for number, keyword in enumerate(keywords) if not module.known >> number & 1]

        operands = list(zip(module.roles, module.are_indices, strict=True))
        # A matmul's first operand stands for its two factors.
        operands = operands[:1] * (self.schedule == Schedule.gemm) + operands
        operands = [operand for operand in operands if operand[0] not in (Role.position, Role.scratch)]
        is_output = [role in (Role.out, Role.per_row_out, Role.column_sum) for role, _ in operands]
        self.inputs = [role for (role, _), output in zip(operands, is_output, strict=True) if not output]
        self.outputs = [operand for operand, output in zip(operands, is_output, strict=True) if output]
        self.updated = [number for number, role in enumerate(self.inputs) if role == Role.in_out]
        self._shaping = [number for number, role in enumerate(self.inputs) if role in (Role.input, Role.in_out)]
        self._parts = [_part(role, is_index) for role, is_index in self.outputs]
        places = sorted(range(len(operands)), key=is_output.__getitem__)
        self._order = None if places == sorted(places) else [places.index(i) for i in range(len(places))]
        self.is_simple = not (self.multiplies or self.draws or self.updated or self._order)
        self._is_elementwise = bool(self._shaping) and not self.multiplies

    def in_order(self, tensors: list[Tensor]) -> list[Tensor]:
        """Puts a list of the inputs and then the outputs into the order of the kernel's operands."""
        return tensors if self._order is None else [tensors[place] for place in self._order]

    def make_outputs(self, inputs: Sequence[Tensor], out: Any, device: torch.device, pooled: bool) -> list[Tensor]:
        """Returns the call's outputs. `out` is None, or has a tensor or a shape for each."""
        dtype = inputs[0].dtype if inputs else torch.float32
        if not dtype.is_floating_point:
            dtype = next((tensor.dtype for tensor in inputs if tensor.is_floating_point()), torch.float32)
        if out is None:
            shape = self._shape(inputs) if self._parts else ()
            return [empty(shape[part], own or dtype, device, pooled) for part, own in self._parts]
        if len(out) != len(self._parts):
            raise TypeError(f"{self.name} has {len(self._parts)} outputs, but out has {len(out)}")
        return [
            given if isinstance(given, Tensor) else empty(given, own or dtype, device, pooled)
            for given, (_, own) in zip(out, self._parts, strict=True)
        ]

    def _shape(self, inputs: Sequence[Tensor]) -> Shape:
        if self._is_elementwise:
            shape: Shape = inputs[self._shaping[0]].shape
            for number in self._shaping[1:]:
                shape = shape if inputs[number].shape == shape else broadcast(shape, inputs[number].shape)
            return shape
        if self.schedule == Schedule.gemm:
            a, b = inputs[0].shape, inputs[1].shape
            return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[-1:])
        raise TypeError(f"{self.name} needs out=, with a tensor or a shape for each output")


def _part(role: Any, is_index: bool) -> tuple[slice, torch.dtype | None]:
    """Returns the slice of the call's shape that an output has, and its type if that is not the inputs'."""
    if role == Role.out:
        return slice(None), None
    return slice(-1) if role == Role.per_row_out else slice(-1, None), torch.int64 if is_index else torch.float32


def empty(shape: Shape, dtype: torch.dtype, device: torch.device, pooled: bool) -> Tensor:
    return _pool.empty(shape, None, dtype) if pooled else torch.empty(shape, dtype=dtype, device=device)


def as_list(out: Any) -> list[Any]:
    """Returns `out` as a list, also when it is a lone tensor or shape."""
    is_list = isinstance(out, list | tuple) and len(out) > 0 and isinstance(out[0], Tensor | list | tuple)
    return list(out) if is_list else [out]
