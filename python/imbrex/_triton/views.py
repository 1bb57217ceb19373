"""Lowers the operations that only rearrange a block, each to arithmetic on the index at which its operand is read."""

import math
from collections.abc import Callable

from imbrex._triton.expression import ONE, ZERO, Expr, Index, compare, convert, infix, integer, replaced, where
from imbrex._triton.ir import Operation, Value

Element = Callable[[Value, Index], Expr]


def _broadcast(operation: Operation, _: Value, index: Index, element: Element) -> Expr:
    (source,) = operation.operands
    return element(source, tuple(ZERO if size == 1 else i for size, i in zip(source.shape, index, strict=False)))


def _reshape(operation: Operation, result: Value, index: Index, element: Element) -> Expr:
    """Reads a reshaped block. Sizes are powers of two, so each new index gives some of the bits of each old one."""
    (source,) = operation.operands
    old_index = []
    for axis, size in enumerate(source.shape):
        unit, total = math.prod(source.shape[axis + 1 :]), ZERO
        for new_axis, (new_size, part) in enumerate(zip(result.shape, index, strict=True)):
            new_unit = math.prod(result.shape[new_axis + 1 :])
            low, high = max(unit, new_unit), min(unit * size, new_unit * new_size)
            if low < high:
                part = infix(">>", part, integer((low // new_unit).bit_length() - 1)) if low > new_unit else part
                part = infix("&", part, integer(high // low - 1)) if high < new_unit * new_size else part
                total = infix("+", total, infix("*", part, integer(low // unit)))
        old_index.append(total)
    return element(source, tuple(old_index))


def _transpose(operation: Operation, _: Value, index: Index, element: Element) -> Expr:
    order = operation.integers("order")
    return element(operation.operands[0], tuple(index[order.index(axis)] for axis in range(len(order))))


def _split(operation: Operation, result: Value, index: Index, element: Element) -> Expr:
    return element(operation.operands[0], (*index, ZERO if result is operation.result else ONE))


def _join(operation: Operation, _: Value, index: Index, element: Element) -> Expr:
    if index[-1].integer is not None:
        return element(operation.operands[index[-1].integer], index[:-1])
    return where(compare("==", index[-1], ZERO), *(element(half, index[:-1]) for half in operation.operands))


def _concatenate(operation: Operation, _: Value, index: Index, element: Element) -> Expr:
    length = operation.operands[0].shape[0]
    within = (infix("&", index[0], integer(length - 1)), *index[1:])
    return where(compare("<", index[0], integer(length)), *(element(half, within) for half in operation.operands))


def _gather(operation: Operation, _: Value, index: Index, element: Element) -> Expr:
    """Reads a gathered block. An index out of range has no defined result, and wraps to stay inside the block."""
    (source, indices), axis = operation.operands, int(operation.attribute("axis"))
    chosen = infix("&", convert(element(indices, index), "i32"), integer(source.shape[axis] - 1))
    return element(source, replaced(index, axis, chosen))


def _range(operation: Operation, _: Value, index: Index, element: Element) -> Expr:
    return infix("+", index[0], integer(int(operation.attribute("start"))))


VIEWS: dict[str, Callable[[Operation, Value, Index, Element], Expr]] = {
    "tt.make_range": _range,
    "tt.splat": _broadcast,
    "tt.broadcast": _broadcast,
    "tt.expand_dims": _reshape,
    "tt.reshape": _reshape,
    "tt.trans": _transpose,
    "tt.split": _split,
    "tt.join": _join,
    "tt.cat": _concatenate,
    "tt.gather": _gather,
}
