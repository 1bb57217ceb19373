"""Evaluates a formula: element-wise operations on matrices, and perhaps a reduction of rows, in one pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from imbrex._dispatch.operator import operator
from imbrex._dispatch.run import Run

# They are in the order of tile::Operation. A comparison gives one or zero.
OPERATIONS = (
    *("add", "subtract", "multiply", "divide", "less", "less_or_equal", "equal", "not_equal"),
    *("negate", "exp", "tanh", "where", "row_sum", "row_max"),
)
MOST_VALUES = 64  # A formula has at most so many inputs and steps.


@dataclass(frozen=True, eq=False)
class Step:
    operation: str
    operands: tuple["Formula", ...]


Formula = Step | Tensor  # A tensor is a matrix of floats, which may have one row or one column to broadcast.


def values_of(formula: Formula) -> list[Formula]:
    """Returns the formula's inputs and then its steps, each of them once and after its operands."""
    found: dict[int, Formula] = {}

    def visit(value: Formula) -> None:
        if id(value) not in found:
            for operand in value.operands if isinstance(value, Step) else ():
                visit(operand)
            found[id(value)] = value

    visit(formula)
    values = sorted(found.values(), key=lambda value: isinstance(value, Step))
    found.clear()  # `visit` refers to itself, and that cycle would keep large inputs alive.
    return values


def with_inputs(formula: Formula, replace: Callable[[Tensor], Tensor]) -> Formula:
    """Returns the same formula of other inputs."""
    new: dict[int, Formula] = {}
    for value in values_of(formula):
        if isinstance(value, Step):
            new[id(value)] = Step(value.operation, tuple(new[id(operand)] for operand in value.operands))
        else:
            new[id(value)] = replace(value)
    return new[id(formula)]


@operator("formula(Tensor(a!) out, Tensor[] inputs, int[] steps, int columns) -> ()", "formula", can_be_planned=False)
def formula_into(run: Run, out: Tensor, inputs: list[Tensor], steps: Sequence[int], columns: int) -> None:
    """Each four `steps` are an operation and three operands. With no steps, the one input is copied."""
    if not steps:
        run("copy", input=inputs[0], out=out)
    elif run.has_data:
        table = torch.tensor(steps, device="cpu").view(-1, 4)
        run("formula", inputs=inputs, steps=table, sizes=[len(out), columns], out=out)


def evaluate(formula: Formula, columns: int, out: Tensor) -> None:
    """Writes a formula of matrices with so many columns to the matrix `out`. All must be plain tensors on a CPU."""
    values = values_of(formula)
    numbers = {id(value): number for number, value in enumerate(values)}
    steps: list[int] = []
    for step in values:
        if isinstance(step, Step):
            operands = [numbers[id(operand)] for operand in step.operands]
            steps += [OPERATIONS.index(step.operation), *(operands + operands[:1] * 2)[:3]]
    formula_into.bypassing_dispatcher(out, [value for value in values if isinstance(value, Tensor)], steps, columns)
