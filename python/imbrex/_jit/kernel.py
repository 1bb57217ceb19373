"""Makes a user's kernel callable as a function of tensors."""

import operator
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from imbrex._jit import autograd, registry, tracing, tuning
from imbrex._jit.arguments import check_arguments, target_of
from imbrex._jit.build import Build, as_list
from imbrex._jit.comparison import Comparison, compare
from imbrex._jit.launch import launch, launch_profiled
from imbrex._jit.map_backward import MapBackward
from imbrex._jit.no_gradient import is_recorded
from imbrex._jit.source import Source
from imbrex._ops.dropout import draw_seed
from imbrex._runtime import counters
from imbrex._runtime import pool as _pool
from imbrex._runtime.modes import observed
from imbrex._runtime.native import native
from imbrex._runtime.target import host_traits

_CPU = torch.device("cpu")
_PLAIN = Tensor, torch.nn.Parameter
_MOST_SHORTCUTS = 256
_shape_of = operator.attrgetter("shape")
_is_compiling = torch.compiler.is_compiling


class Kernel:
    """Call it with a tensor for each operand that it reads, and its members by keyword. It returns its outputs."""

    def __init__(self, source: Source, sizes: Iterable[Sequence[int]]) -> None:
        try:
            self._sizes = [tuple(map(operator.index, candidate)) for candidate in sizes] or [()]
        except TypeError:
            raise TypeError("sizes must be a list of tuples of whole numbers, as in [(64, 64), (128, 32)]") from None
        self._source = source
        self._builds: dict[tuple[object, ...], list[Build]] = {}
        self._choices: dict[tuple[object, ...], Build] = {}
        self._shortcuts: dict[object, tuple[Callable[..., None], list[Callable[[], Tensor]]]] = {}
        self._backward = MapBackward(source, self._sizes[0])
        self._key = registry.register(self, (source, self._sizes))

    def __repr__(self) -> str:
        return f"<imbrex kernel {self._source.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._sizes)

    @observed
    def __call__(self, /, *inputs: Tensor, out: Any = None, seed: Tensor | None = None, **members: float) -> Any:
        """Runs the kernel.

        `out` has a tensor to write or a shape to allocate, for each output. `seed` is one int64, if the kernel draws.
        """
        is_usual = out is None and seed is None and not _is_compiling() and not counters.active
        is_usual = is_usual and not is_recorded(inputs, members)
        if shortcut := is_usual and self._shortcuts.get(kind := _kind(inputs, members)):
            run, makers = shortcut
            outputs = [make() for make in makers]
            try:
                run([*inputs, *outputs], [*members.values()], None)
            except TypeError:
                # This call raises an error that says what is wrong.
                outputs = self._outputs(inputs, None, None, members)
        else:
            outputs = self._outputs(inputs, None if out is None else as_list(out), seed, members)
            if is_usual and kind:
                self._remember(kind, outputs, members)
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def compile(self, target: str | None = None, *keywords: str) -> None:
        """Compiles it now, for calls with these keywords. A GPU's target, such as "sm_80", needs nvcc and no GPU."""
        self._compile(target or native.target(), keywords)

    def check(self, formula: Callable[..., Any], /, *inputs: Tensor, **keywords: Any) -> Comparison:
        """Compares its results with those of `formula(*inputs)` in float64. Raises AssertionError if they differ."""
        return compare(lambda *tensors: self(*tensors, **keywords), formula, inputs, gradients=False)

    def _remember(self, kind: tuple[object, ...], outputs: list[Tensor], members: dict[str, float]) -> None:
        """Stores a shortcut, so that the next call with the same shapes has nothing to work out."""
        build, *others = self._builds[(_CPU, *members)]
        if build.is_simple and not (others or host_traits().has_device_memory):
            if len(self._shortcuts) >= _MOST_SHORTCUTS:
                self._shortcuts.clear()
            self._shortcuts[kind] = build.module.run, [_pool.maker(made.shape, made.dtype) for made in outputs]

    def _outputs(
        self, inputs: Sequence[Tensor], out: Any, seed: Tensor | None, members: dict[str, float], strict: bool = True
    ) -> list[Tensor]:
        """Runs or traces the call. Unless `strict` is set, it ignores keywords that are not its members."""
        if _is_compiling() or (inputs and type(inputs[0]) not in _PLAIN and isinstance(inputs[0], Tensor)):
            return tracing.call_kernel(self, inputs, out, seed, members, strict)
        return self._run_recorded(inputs, out, seed, members, strict)

    def _run_recorded(
        self, inputs: Sequence[Tensor], out: Any, seed: Tensor | None, members: dict[str, float], strict: bool
    ) -> list[Tensor]:
        """Runs the kernel, and adds the call to autograd's graph if it belongs there."""
        outputs, build, seed = self._run(inputs, out, seed, members, strict)
        if is_recorded([*inputs, *out] if out else inputs, members):
            return autograd.record(self._key, build, inputs, outputs, out or (), seed, members)
        return outputs

    def _run(
        self, inputs: Sequence[Tensor], out: Any, seed: Tensor | None, members: dict[str, float], strict: bool
    ) -> tuple[list[Tensor], Build, Tensor | None]:
        """Returns the outputs, and the build and the seed that made them."""
        try:
            first = inputs[0] if inputs or out is None else out[0]
            device = first.device if isinstance(first, Tensor) and not first.is_cpu else _CPU
            builds = self._builds.get((device, *members)) or self._builds_for(device, tuple(members))
            build = self._admit(builds[0], inputs, strict)
            if seed is None and build.draws:
                seed = draw_seed(device)
            outputs = build.make_outputs(inputs, out, device, device is _CPU)
            tensors, values = [*inputs, *outputs], list(members.values())
            if len(builds) > 1:
                build = self._tuned(builds, tensors, values, seed, device)
            (launch_profiled if counters.active else launch)(build, tensors, values, seed, device)
        except (AttributeError, IndexError, TypeError):
            check_arguments(self._source.name, inputs, out, seed, members)
            raise
        if out is not None or build.updated:
            torch.autograd.graph.increment_version([*outputs, *(inputs[number] for number in build.updated)])
        return outputs, build, seed

    def _admit(self, build: Build, inputs: Sequence[Tensor], strict: bool) -> Build:
        if len(inputs) != len(build.inputs):
            raise TypeError(f"{build.name} takes {len(build.inputs)} tensors, but got {len(inputs)}")
        if strict and build.unknown:
            raise TypeError(f"{build.name} has no member named {build.unknown[0]}")
        return build

    def _builds_for(self, device: torch.device, keywords: tuple[str, ...]) -> list[Build]:
        key = device, *keywords
        if key not in self._builds:
            self._builds[key] = self._compile(target_of(device, self._source.name), keywords)
        return self._builds[key]

    def _compile(self, target: str, keywords: Sequence[str]) -> list[Build]:
        if len(self._sizes) == 1:
            return [Build(self._source, target, self._sizes[0], keywords)]
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as compilers:
            return list(compilers.map(lambda sizes: Build(self._source, target, sizes, keywords), self._sizes))

    def _tuned(
        self, builds: list[Build], tensors: list[Tensor], values: list[float], seed: Tensor | None, device: torch.device
    ) -> Build:
        def trial(build: Build) -> None:
            launch(build, spares, values, seed, device)

        kind = tuning.shape_class(tensors, device)
        if (builds[0], kind) not in self._choices:
            written = {*builds[0].updated, *range(len(builds[0].inputs), len(tensors))}
            spares = [tensor.detach().clone() if number in written else tensor for number, tensor in enumerate(tensors)]
            self._choices[builds[0], kind] = tuning.choose(builds, kind, trial, device)
        return self._choices[builds[0], kind]


def _kind(inputs: Sequence[Tensor], members: dict[str, float]) -> tuple[object, ...] | None:
    """Returns everything that decides the outputs of a call on ordinary CPU tensors, or None for another call."""
    try:
        first = inputs[0]
        if type(first) in _PLAIN and first.is_cpu and (dtype := first.dtype).is_floating_point:
            return dtype, *members, *map(_shape_of, inputs)
    except (AttributeError, IndexError, RuntimeError):
        pass
    return None
