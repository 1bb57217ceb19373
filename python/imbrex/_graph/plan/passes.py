"""Holds the plans of a recording's passes, which agree on where the saved tensors lie.

The forward plan's values are numbered: the graph's inputs, the constants, the seeds, and then its outputs. Those are
the graph's results, one bundle of what is saved, and the inputs of linear layers that int8 keeps. A backward plan takes
the variables, the results' gradients, all those values, and its own constants.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from imbrex._graph.plan.program import Program
from imbrex._graph.plan.recording import Recording
from imbrex._graph.plan.steps import Buffer, ForeignStep, KeepStep, NoPlan, Step, used_by_step, without_dead_steps
from imbrex._graph.plan.writer import Writer


def _used_by(steps: list[Step]) -> dict[Buffer, None]:
    return {buffer: None for step in steps for buffer in used_by_step(step)}


class Backward:
    def __init__(self, program: Program, constants: list[Tensor], places: list[int]) -> None:
        self.program, self.constants = program, constants
        self.places = places  # The plan's outputs are the gradients of the inputs at these places.


class Passes:
    def __init__(self, name: str, recording: Recording) -> None:
        self._name, self._recording = name, recording
        self._is_parameter = recording.is_parameter
        self._variables = list(recording.symbols.examples)
        forward, recorder = recording.forward, recording.recorder
        self.is_differentiable = any(recording.is_differentiable)
        self._saved = set(recorder.kept_for_backward) if self.is_differentiable else set()
        self._results = [view for view in forward.outputs if view is not None]
        steps = without_dead_steps(forward.steps, self._saved | {view.buffer for view in self._results})

        # Seeds can be drawn ahead, all at once, unless stock's operators draw between them.
        draws = [step for step in steps if isinstance(step, ForeignStep) and step.draws]
        self._seeds = [step.seed for step in draws if step.seed] if all(step.seed for step in draws) else []
        steps = [step for step in steps if step not in draws] if self._seeds else steps
        self.has_cuts = any(isinstance(step, ForeignStep) for step in steps)
        self.draws, self.seed_count = bool(draws), len(self._seeds)

        used = _used_by(steps) | dict.fromkeys(self._saved)
        self._constants = [buffer for buffer in used if buffer in recorder.constants]
        self._kept = [step.kept for step in steps if isinstance(step, KeepStep)]
        elsewhere = {*self._seeds, *self._kept, *(view.buffer for view in self._results)}
        self._bundled = [each for each in used if each in self._saved and not each.is_input and each not in elsewhere]
        self._made_here = {*used, *_used_by(forward.steps), *(each for each in forward.inputs if type(each) is Buffer)}
        self.constants = [recorder.constants[buffer] for buffer in self._constants]
        self.forward = Program(name, self._write_forward(steps), steps, self._variables, forward.record)
        self.result_count, self.output_count = len(self._results), len(self._results) + 1 + len(self._kept)
        self._sort_values()

    def _write_forward(self, steps: list[Step]) -> Any:
        writer = Writer(self._recording.symbols, self._variables)
        for value in (*self._recording.forward.inputs, *self._constants):
            writer.input(value)
        if self._seeds:
            writer.seeds(self._seeds)
        for view in self._results:
            writer.output(view)
        if self.is_differentiable:
            writer.bundle(self._bundled, is_input=False)
        for step in steps:
            writer.step(step)
        return writer.finish()

    def _sort_values(self) -> None:
        """Says how the autograd node has to hold each value of the forward pass."""
        inputs = self._recording.forward.inputs
        self.input_count = len(inputs)
        first_output = self.argument_count = len(inputs) + len(self._constants) + bool(self._seeds)
        tensors = [place for place, value in enumerate(inputs) if type(value) is Buffer]
        needed = [place for place in tensors if inputs[place] in self._saved]
        self.needed_parameters = [place for place in needed if self._is_parameter[place]]
        self.idle_inputs = [place for place in tensors if place not in needed and not self._is_parameter[place]]
        self.tensor_inputs = tensors
        self.saved_places = [place for place in needed if not self._is_parameter[place]]
        self.saved_places += [first_output + at for at, view in enumerate(self._results) if view.buffer in self._saved]
        self.saved_places += [first_output + len(self._results) + at for at in range(1 + len(self._kept))]
        self.constant_results = [at for at, flag in enumerate(self._recording.is_differentiable) if not flag]
        self.unused_inputs = self._recording.unused_places

    def usual_gradients(self, side_results: Collection[int]) -> tuple[Tensor | None, ...]:
        """Returns gradients, with no values, for the results that a backward pass usually brings them for."""
        example_of = self._recording.symbols.example_of
        return tuple(
            torch.empty([*map(example_of, view.sizes)], dtype=view.dtype, device="cpu")
            if is_differentiable and place not in side_results
            else None
            for place, (view, is_differentiable) in enumerate(
                zip(self._results, self._recording.is_differentiable, strict=True)
            )
        )

    def backward(self, douts: Sequence[Tensor | None]) -> Backward:
        """Records and writes the plan for gradients that are given, and lie, as these do."""
        recording, known = self._recording, set(self._recording.symbols.examples)
        backward = recording.backward(douts)
        gradients = {place: view for place, view in enumerate(backward.outputs) if view is not None}
        steps = without_dead_steps(backward.steps, {view.buffer for view in gradients.values()})
        if any(isinstance(step, ForeignStep) and step.seed for step in steps):
            raise NoPlan("its backward pass draws new seeds")
        used = _used_by(steps)
        constants = [each for each in used if each in recording.recorder.constants and each not in self._constants]
        variables = self._variables + [symbol for symbol in recording.symbols.examples if symbol not in known]

        writer = Writer(recording.symbols, variables)
        for value in (*self._variables, *backward.inputs):
            writer.input(value)
        for value in recording.forward.inputs:
            writer.input(value if type(value) is Buffer and value in self._saved else None)
        for buffer in self._constants:
            writer.input(buffer)
        if self._seeds:
            writer.seeds(self._seeds)
        for view in self._results:
            writer.input(view if view.buffer in self._saved else None)
        writer.bundle(self._bundled, is_input=True)
        for buffer in (*self._kept, *constants):
            writer.input(buffer)
        writer.check_given(steps, self._made_here)
        for place, view in gradients.items():
            writer.output(view, is_gradient=self._is_parameter[place])
        for step in steps:
            writer.step(step)
        program = Program(self._name, writer.finish(), steps, variables, backward.record)
        return Backward(program, [recording.recorder.constants[buffer] for buffer in constants], list(gradients))
