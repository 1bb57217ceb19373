"""Describes what a recording holds: steps, and the views of buffers that they read and write."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from imbrex._dispatch.operator import Operator
from imbrex._runtime.calls import map_tensors
from imbrex._runtime.native import native


class NoPlan(Exception):
    """Says why a graph has to run operator by operator."""


@dataclass(eq=False)
class Buffer:
    """A piece of memory, with the layout of the tensor that it was made for."""

    dtype: torch.dtype
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    is_input: bool = False
    is_kept_input: bool = False  # It is a linear layer's input for the backward pass, in a form chosen at run time.


@dataclass(frozen=True, eq=False)
class View:
    """A tensor as a step sees it. The offset and the strides count elements, and any number may be symbolic."""

    buffer: Buffer
    dtype: torch.dtype
    offset: Any
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]


@dataclass(eq=False)
class Origin:
    """The call of one of our operators that launched some steps. A profile counts it once."""

    operator: Operator
    arguments: tuple[Any, ...]
    outputs: Any = None


@dataclass(eq=False)
class NativeStep:
    """A call of an operator of the C++ table."""

    operator: str
    precision: str
    arguments: dict[str, Any]
    origin: Origin | None  # It is None if the step stands for one of stock's operators.


@dataclass(eq=False)
class KeepStep:
    """Keeps a linear layer's input for the weights' gradients: in int8 if its values allow that, or else as it is."""

    input: View
    weights: list[View]
    precision: str
    kept: Buffer


@dataclass(eq=False)
class ForeignStep:
    """A call of an operator that plans do not know. It cuts the plan, since Python has to make it."""

    name: str
    function: Callable[..., None]  # It takes `values`, with a tensor for each view and an int for each size.
    values: list[Any]
    written: list[Buffer] = field(default_factory=list)
    draws: bool = False  # It draws random numbers.
    seed: Buffer | None = None  # All that it does is to draw this seed for one of our dropout masks.


Step = NativeStep | KeepStep | ForeignStep


def views_in(value: Any) -> list[View]:
    found: list[View] = []
    map_tensors(found.append, value, kind=View)
    return found


def written_by_step(step: Step) -> list[Buffer]:
    if isinstance(step, NativeStep):
        written = [step.arguments.get(name) for name in native.written_parameters(step.operator)]
        return [view.buffer for view in views_in(written)]
    return [step.kept] if isinstance(step, KeepStep) else step.written


def used_by_step(step: Step) -> list[Buffer]:
    """Returns the buffers that a step reads or writes."""
    if isinstance(step, KeepStep):
        return [step.kept, *(view.buffer for view in (step.input, *step.weights))]
    return [view.buffer for view in views_in(step.arguments if isinstance(step, NativeStep) else step.values)]


def _without_dead_results(step: NativeStep, live: set[Buffer]) -> NativeStep:
    """Leaves out the results that a step can skip and that nothing reads.

    No profile counts a step that skips all its layers, whose results are its `outs`.
    """
    skippable = {name: step.arguments[name] for name in (step.origin.operator.skippable if step.origin else ())}
    if all(view.buffer in live for view in views_in(skippable)):
        return step
    wanted = map_tensors(lambda view: view if view.buffer in live else None, skippable, kind=View)
    skips_all_layers = "outs" in wanted and not views_in(wanted)
    return replace(step, arguments=step.arguments | wanted, origin=None if skips_all_layers else step.origin)


def without_dead_steps(steps: list[Step], results: set[Buffer]) -> list[Step]:
    """Drops the steps whose results nothing reads, such as the last matmul of a checkpoint's recomputation.

    A step that draws random numbers stays, since the generator has to move on as it would without a plan.
    """
    live, kept = set(results), []
    for step in reversed(steps):
        written = written_by_step(step)
        is_unread = live.isdisjoint(written) and not any(buffer.is_input for buffer in written)
        if is_unread and not (isinstance(step, ForeignStep) and (step.draws or not written)):
            continue
        if isinstance(step, NativeStep):
            step = _without_dead_results(step, live)
        live.update(used_by_step(step))
        kept.append(step)
    return kept[::-1]
