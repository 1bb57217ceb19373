"""Writes recorded steps into a native plan."""

import math
from collections.abc import Iterable
from functools import reduce
from typing import Any

import sympy
import torch
from torch import SymInt

from imbrex._graph.plan.steps import Buffer, ForeignStep, KeepStep, NativeStep, NoPlan, Step, View, used_by_step
from imbrex._graph.plan.symbols import Symbols, expression_of
from imbrex._runtime.calls import map_tensors
from imbrex._runtime.native import native

_ALIGNMENT = 64

# PyTorch has classes of its own for most of these, so they go by name.
_OPERATIONS = {"Add": "+", "Mul": "*", "Max": "max", "Min": "min", "FloorDiv": "//", "CleanDiv": "//"}
_OPERATIONS |= {"Mod": "%", "PythonMod": "%"}


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Writer:
    """Builds one plan. Inputs and outputs are declared in order, and any other buffer becomes a temporary."""

    def __init__(self, symbols: Symbols, variables: Iterable[sympy.Symbol]) -> None:
        self.plan, self._symbols = native.Plan(), symbols
        self._sizes: dict[Any, Any] = {symbol: self.plan.variable() for symbol in variables}
        self._variables = set(self._sizes)
        self._places: dict[Buffer, tuple[Any, Any]] = {}  # Each has a native buffer, and its offset in bytes there.
        self._whole_views: dict[Buffer, Any] = {}

    def size(self, value: Any) -> Any:
        expression = expression_of(value)
        if expression not in self._sizes:
            self._sizes[expression] = self._new_size(expression)
        return self._sizes[expression]

    def _new_size(self, expression: Any) -> Any:
        if isinstance(expression, int | sympy.Integer):
            return self.plan.constant(int(expression))
        kind, terms = _OPERATIONS.get(type(expression).__name__), expression.args
        if type(expression).__name__ in ("Pow", "PowByNatural") and terms[1].is_Integer and terms[1] > 0:
            kind, terms = "*", [terms[0]] * int(terms[1])
        if kind is None:
            raise NoPlan(f"it has the size {expression}")
        return reduce(lambda a, b: self.plan.combine(kind, a, b), map(self.size, terms))

    def _layout(self, tensor: Buffer | View) -> tuple[list[Any], list[Any]]:
        return [*map(self.size, tensor.sizes)], [*map(self.size, tensor.strides)]

    def _bytes_of(self, buffer: Buffer) -> Any:
        sizes, strides = ([*map(expression_of, each)] for each in (buffer.sizes, buffer.strides))
        elements = math.prod(sizes)
        examples = [[*map(self._symbols.example_of, each)] for each in (buffer.sizes, buffer.strides)]
        if 0 < math.prod(examples[0]) < 1 + sum((size - 1) * stride for size, stride in zip(*examples, strict=True)):
            elements = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))  # It has gaps.
        return self.size(elements * buffer.dtype.itemsize)

    def input(self, value: Any) -> None:
        """Declares a buffer, a view that is all of one, a size, or None for a value that the plan does not read."""
        if value is None:
            self.plan.input_ignored()
        elif isinstance(value, Buffer) and value.is_kept_input:
            self._whole_views[value] = self.plan.input_as_given()
        elif isinstance(value, Buffer | View):
            buffer = value if isinstance(value, Buffer) else value.buffer
            self._places[buffer] = self.plan.input_tensor(_name_of(value.dtype), *self._layout(value)), self.size(0)
        else:
            self.plan.input_number(self.size(value))

    def output(self, view: View, is_gradient: bool = False) -> None:
        native_buffer = self.plan.output(_name_of(view.dtype), *self._layout(view), is_gradient)
        self._places[view.buffer] = native_buffer, self.size(0)

    def bundle(self, buffers: list[Buffer], is_input: bool) -> None:
        """Lays buffers side by side in one tensor of bytes, which is an input or an output."""
        combine, offsets = self.plan.combine, [self.size(0)]
        for buffer in buffers:
            lines = combine(
                "//", combine("+", self._bytes_of(buffer), self.size(_ALIGNMENT - 1)), self.size(_ALIGNMENT)
            )
            offsets.append(combine("+", offsets[-1], combine("*", lines, self.size(_ALIGNMENT))))
        layout = "uint8", [offsets.pop()], [self.size(1)]
        whole = self.plan.input_tensor(*layout) if is_input else self.plan.output(*layout, False)
        self._places.update({buffer: (whole, offset) for buffer, offset in zip(buffers, offsets, strict=True)})

    def seeds(self, buffers: list[Buffer]) -> None:
        """Declares an input that has one element for each of these seeds."""
        whole = self.plan.input_tensor("int64", [self.size(len(buffers))], [self.size(1)])
        self._places.update({buffer: (whole, self.size(8 * number)) for number, buffer in enumerate(buffers)})

    def _view(self, view: View) -> Any:
        if view.buffer.is_kept_input:
            return self._whole_views[view.buffer]
        if view.buffer not in self._places:
            self._places[view.buffer] = self.plan.temporary(self._bytes_of(view.buffer)), self.size(0)
        native_buffer, start = self._places[view.buffer]
        offset = self.plan.combine("+", start, self.size(expression_of(view.offset) * view.dtype.itemsize))
        return self.plan.view(native_buffer, _name_of(view.dtype), offset, *self._layout(view))

    def _values(self, values: Any) -> Any:
        def convert(value: Any) -> Any:
            return self._view(value) if isinstance(value, View) else self.size(value)

        return map_tensors(convert, map_tensors(list, values, kind=torch.Size), kind=View | SymInt)  # type: ignore[arg-type]

    def step(self, step: Step) -> None:
        if isinstance(step, NativeStep):
            self.plan.step(step.operator, step.precision, self._values(step.arguments))
        elif isinstance(step, KeepStep):
            view = self.plan.keep_input(self._view(step.input), self._values(step.weights), step.precision)
            self._whole_views[step.kept] = view
        elif isinstance(step, ForeignStep):
            self.plan.foreign_step(step.name, step.function, self._values(step.values))

    def check_given(self, steps: list[Step], made_elsewhere: set[Buffer]) -> None:
        """Makes sure that the steps use no buffer of another pass that was not declared as an input."""
        used = {buffer for step in steps for buffer in used_by_step(step)}
        if (used & made_elsewhere) - self._places.keys() - self._whole_views.keys():
            raise NoPlan("its backward pass needs a tensor that was not saved")

    def finish(self) -> Any:
        for left, relation, right in self._symbols.requirements():
            if sympy.Tuple(left, right).free_symbols <= self._variables:
                self.plan.require(self.size(left), relation, self.size(right))
        return self.plan
