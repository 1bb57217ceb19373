"""Runs a Map's backward pass, which jit/gradient.h derives from its body. It is compiled at its first use."""

from collections.abc import Sequence

import torch
from torch import Tensor

from imbrex._jit.arguments import target_of
from imbrex._jit.build import Build, Role, empty
from imbrex._jit.diagnostics import CompileError
from imbrex._jit.launch import launch, launch_profiled
from imbrex._jit.no_gradient import are_zero
from imbrex._jit.source import Source
from imbrex._ops.arithmetic import sum_to
from imbrex._runtime import counters

_MOST_OPERANDS = 12


class MapBackward:
    def __init__(self, source: Source, sizes: Sequence[int]) -> None:
        self._source, self._sizes = source, sizes
        self._builds: dict[tuple[object, ...], Build | CompileError] = {}

    def __call__(
        self,
        forward: Build,
        inputs: list[Tensor],
        douts: list[Tensor],
        wanted: list[int],
        seed: Tensor | None,
        members: dict[str, float],
    ) -> list[Tensor]:
        """Returns the gradients of the inputs numbered `wanted`, contiguous and of those inputs' shapes and types."""
        shape, device, gradients = douts[0].shape, douts[0].device, list[Tensor]()
        room = _MOST_OPERANDS - len(forward.module.roles)  # One launch has room for so many gradients.
        for start in range(0, len(wanted), room or 1):
            numbers = wanted[start : start + (room or 1)]
            build = self._build(forward, numbers, device, tuple(members))
            if isinstance(build, CompileError):
                if are_zero(douts):
                    return [inputs[number].new_zeros(inputs[number].shape) for number in wanted]
                raise CompileError(str(build), build.output)
            # A gradient that still has to be summed stays in float32.
            types = [inputs[n].dtype if inputs[n].shape == shape else torch.float32 for n in numbers]
            results = [empty(shape, dtype if room else torch.float32, device, device.type == "cpu") for dtype in types]
            given = forward.in_order([*inputs, *douts])
            tensors = [*given, *results] if room else [*given[:-1], results[0].copy_(given[-1])]
            (launch_profiled if counters.active else launch)(build, tensors, [*members.values()], seed, device)
            for result, number in zip(results, numbers, strict=True):
                gradients.append(sum_to(result, inputs[number].shape).to(inputs[number].dtype).contiguous())
        return gradients

    def _build(
        self, forward: Build, numbers: list[int], device: torch.device, keywords: tuple[str, ...]
    ) -> Build | CompileError:
        key = forward, *numbers
        if key not in self._builds:
            operands = [operand for operand, role in enumerate(forward.module.roles) if role == Role.input]
            target, wanted = target_of(device, forward.name), [operands[number] for number in numbers]
            try:
                self._builds[key] = _of_same_source(Build(self._source, target, self._sizes, keywords, wanted), forward)
            except CompileError as error:
                advice = f"{forward.name} has no gradient: give it one with imbrex.differentiable. On dual numbers,"
                self._builds[key] = CompileError(f"{advice} {error}", error.output)
        return self._builds[key]


def _of_same_source(backward: Build, forward: Build) -> Build:
    for path, digest in forward.sources.items():
        if backward.sources.get(path, digest) != digest:
            raise RuntimeError(f"{forward.name} has no gradient, since {path} has changed: call imbrex.jit again")
    backward.name += " backward"  # A profile shows this name.
    return backward
