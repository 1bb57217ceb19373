"""Runs a native plan, and tells an open profile what each of its steps did."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import SymInt, Tensor

from imbrex import _torch_compat as compat
from imbrex._dispatch.operator import bytes_in
from imbrex._graph.plan.steps import ForeignStep, KeepStep, NativeStep, Origin, Step
from imbrex._graph.plan.symbols import value_of
from imbrex._runtime import counters, pool
from imbrex._runtime.calls import map_tensors
from imbrex._runtime.gpu.device_guard import device_guard
from imbrex._runtime.target import CPU, is_gpu

# A plan takes its arena from the first of these. An output comes from the second, or from the third if it is so large.
ALLOCATORS: list[Any] = [pool.arena, compat.empty_on_cpu, pool.empty, pool.SMALLEST_BYTES]

_OWN_NAMES = "imbrex."


class Program:
    """One pass of a graph. `variables` are the symbols that the plan's variables stand for, in their order."""

    def __init__(
        self, name: str, plan: Any, steps: list[Step], variables: list[Any], record: counters.Counters
    ) -> None:
        self.plan, self.match = plan, plan.match
        self._name, self._steps, self._variables, self._record = name, steps, variables, record
        self._cuts = [step.name for step in steps if isinstance(step, ForeignStep)]
        self._is_on_gpu = is_gpu(CPU)

    def run(self, layout: Any, inputs: Sequence[Any]) -> list[Tensor]:
        report: list[Any] | None = [] if counters.active else None
        with compat.without_autocast():  # Autocast had its say when the steps were recorded.
            if self._is_on_gpu:
                with device_guard(CPU) as device:
                    outputs: list[Tensor] = self.plan.run(layout, inputs, *ALLOCATORS, device, report)
            else:
                outputs = self.plan.run(layout, inputs, *ALLOCATORS, None, report)
        if report is not None:
            with compat.without_overrides():
                self._tell_profile(report, dict(zip(self._variables, layout.variables, strict=True)))
        return outputs

    def _tell_profile(self, report: list[Any], variables: dict[Any, int]) -> None:
        counters.record_again(self._record)
        counters.record_plan(self._name, cuts=self._cuts)
        efforts: dict[Origin, counters.Effort] = {}
        for step, (seconds, *counts) in zip(self._steps, report, strict=True):
            effort = counters.Effort(0, seconds, 0, 0, *counts)
            if isinstance(step, NativeStep) and step.origin is not None:
                efforts[step.origin] = efforts.get(step.origin, counters.Effort()) + effort
            elif not isinstance(step, ForeignStep):
                name = "round to int8" if isinstance(step, KeepStep) else step.operator
                counters.record_kernel([name], effort + counters.Effort(calls=1), is_call=False)
            elif not step.name.startswith(_OWN_NAMES):  # One of ours has counted itself.
                counters.record_stock(step.name.removeprefix("aten."), seconds)
        for origin, effort in efforts.items():
            arguments, outputs = _at_sizes((origin.arguments, origin.outputs), variables)
            work = counters.Effort(1, 0, origin.operator.flops(outputs, *arguments), bytes_in((arguments, outputs)))
            counters.record_kernel(origin.operator.profile_names(*arguments), effort + work, origin.operator.is_call)


def _at_sizes(values: Any, variables: dict[Any, int]) -> Any:
    """Returns the fake tensors among the values as ones with no memory, at the sizes of this call."""

    def concrete(value: Any) -> Any:
        if isinstance(value, SymInt):
            return value_of(value, variables)
        return torch.empty([value_of(size, variables) for size in value.shape], dtype=value.dtype, device="meta")

    return map_tensors(concrete, values, kind=Tensor | SymInt)  # type: ignore[arg-type]
