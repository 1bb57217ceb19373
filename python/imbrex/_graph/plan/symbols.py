"""Makes fake tensors whose sizes are variables, and says under what conditions a run on them holds."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from imbrex import _dynamo_compat as dynamo_compat
from imbrex import _torch_compat as compat
from imbrex._graph.plan.steps import NoPlan
from imbrex._runtime.native import PARAMETER_TYPES

# An input has one label for each of its axes, or one in all if it is an int. Sizes with the same label are always
# equal, and one that never changes has None.
Labels = Sequence[Hashable]

_RELATIONS = {sympy.Eq: "==", sympy.Ne: "!=", sympy.Le: "<=", sympy.Lt: "<"}


def labels_of(example: Any) -> Labels:
    """Returns the labels of an input of Dynamo's graph, from the fake value that it was traced with."""
    sizes = example.shape if isinstance(example, Tensor) else [example]
    expressions = [expression_of(size) for size in sizes]
    return [each if getattr(each, "free_symbols", None) else None for each in expressions]


def expression_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, SymInt) else size


def value_of(size: Any, variables: dict[sympy.Symbol, int]) -> int:
    return size if type(size) is int else int(expression_of(size).xreplace(variables))


class Symbols:
    """The variables of one recording. Whatever PyTorch has assumed of them becomes a requirement of the plan."""

    def __init__(self) -> None:
        self._sizes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.fake_mode = compat.FakeTensorMode(shape_env=self._sizes, allow_non_fake_inputs=True)
        self.examples: dict[sympy.Symbol, int] = {}  # Each variable has the value that it was made for.
        self._of_label: dict[Hashable, Any] = {}

    def size(self, value: int, label: Hashable) -> Any:
        """Returns a variable, unless the size is fixed. PyTorch treats 0 and 1 in their own ways, so they are fixed."""
        if label is None or value < 2:
            return value
        if (label, value) not in self._of_label:
            source = dynamo_compat.source_named(f"size{len(self.examples)}")
            symbol = self._sizes.create_symbol(value, source, dynamic_dim=DimDynamic.DYNAMIC)
            self.examples[symbol] = value
            self._of_label[label, value] = self._sizes.create_symintnode(symbol, hint=value)
        return self._of_label[label, value]

    def strides(self, tensor: Tensor, sizes: Sequence[Any]) -> list[Any]:
        """Returns a real tensor's strides in terms of these sizes. One that they do not explain becomes a variable."""
        strides: list[Any] = [0] * len(sizes)
        explained: dict[int, Any] = {0: 0, 1: 1}
        for axis in sorted(range(len(sizes)), key=lambda axis: (tensor.stride(axis), -axis)):
            stride = tensor.stride(axis)
            if stride not in explained and tensor.shape[axis] > 1:
                can_change = any(isinstance(size, SymInt) for size in sizes)
                explained[stride] = self.size(stride, object() if can_change else None)
            strides[axis] = explained.get(stride, stride)
            if stride and tensor.shape[axis] > 1:
                explained[stride * tensor.shape[axis]] = strides[axis] * sizes[axis]
        return strides

    def example_of(self, size: Any) -> int:
        """Returns the value that a size had in the call that was recorded."""
        return value_of(size, self.examples)

    def fake_like(self, tensor: Tensor, sizes: Sequence[Any]) -> Tensor:
        strides = self.strides(tensor, sizes)
        with self.fake_mode:
            return torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=tensor.device)

    def fake_input(self, value: Any, labels: Labels) -> Any:
        if type(value) is int:
            return self.size(value, labels[0])
        if type(value) not in (Tensor, *PARAMETER_TYPES):
            raise NoPlan(f"one of its inputs is a {type(value).__name__}")
        sizes = [self.size(size, label) for size, label in zip(value.shape, labels, strict=True)]
        return self.fake_like(value, sizes).requires_grad_(value.requires_grad)

    def requirements(self) -> Iterator[tuple[Any, str, Any]]:
        """Gives each as two expressions with a relation between them."""
        yield from ((2, "<=", symbol) for symbol in self.examples)
        for guard in self._sizes.guards:
            yield from self._relations(sympy.to_nnf(guard.expr, simplify=False))

    def _relations(self, condition: Any) -> Iterator[tuple[Any, str, Any]]:
        if isinstance(condition, sympy.And):
            for part in condition.args:
                yield from self._relations(part)
        elif isinstance(condition, sympy.Or):  # A plan has no alternatives, so it requires one that held.
            yield from self._relations(next(part for part in condition.args if part.xreplace(self.examples)))
        elif isinstance(condition, sympy.Ge | sympy.Gt):
            yield from self._relations(condition.reversed)
        elif type(condition) in _RELATIONS:
            yield condition.lhs, _RELATIONS[type(condition)], condition.rhs
        elif condition is not sympy.true:
            raise NoPlan(f"it depends on the condition {condition}")
