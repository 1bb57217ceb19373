"""Builds scalar C++ expressions. One of them stands for every element of a block, as a function of loop variables."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from imbrex._triton.ir import Shape, bytes_of, is_float, is_pointer
from imbrex._triton.scratch import Buffer


@dataclass(eq=False)
class Expr:
    # It is an operator, a function, a buffer that `args` index, or a name or literal that has no `args`.
    op: str | Buffer
    type: str
    args: tuple["Expr", ...] = ()
    name: str = ""  # It names the Python variable that the expression stands for.
    integer: int | None = None  # It is the value of an integer constant.
    variables: frozenset[str] = field(default_factory=frozenset)  # It depends on these loop variables.
    depth: int = 0

    def __post_init__(self) -> None:
        self.variables = self.variables.union(*(arg.variables for arg in self.args))
        self.depth = 1 + max((arg.depth for arg in self.args), default=0)


Index = tuple[Expr, ...]
T = TypeVar("T")


def variable(name: str) -> Expr:
    return Expr(name, "i32", variables=frozenset([name]))


def integer(value: int, type: str = "i32") -> Expr:
    if type == "bool":
        return Expr("true" if value & 1 else "false", type, integer=value & 1)
    span = 1 << 8 * bytes_of(type)
    lowest = 0 if type.startswith("u") else -span // 2
    value = (value - lowest) % span + lowest
    digits = f"{value % span:#x}U" if value == lowest < 0 or value >= 1 << 63 else str(value)
    return Expr(digits if type == "i32" and value != lowest else f"{type}({digits})", type, integer=value)


ZERO, ONE = integer(0), integer(1)


def any_index(shape: Shape) -> Index:
    """Returns a symbolic index, which serves analysis and is never written out."""
    return tuple(variable(str(axis)) if size > 1 else ZERO for axis, size in enumerate(shape))


def replaced(items: tuple[T, ...], axis: int, *new: T) -> tuple[T, ...]:
    """Returns an index or a shape with one axis changed, or dropped."""
    return (*items[:axis], *new, *items[axis + 1 :])


def real(value: float, type: str) -> Expr:
    text = repr(value) + "F" * (type != "f64") if math.isfinite(value) else "-" * (value < 0) + "tl::infinity"
    literal = Expr(text, "f64" if type == "f64" and math.isfinite(value) else "f32")
    return convert(literal, type)


def zero(type: str) -> Expr:
    if is_pointer(type):
        return bitcast(integer(0, "i64"), type)
    return real(0.0, type) if is_float(type) else integer(0, type)


def call(function: str, type: str, *args: Expr) -> Expr:
    return Expr(function, type, args)


def convert(x: Expr, type: str) -> Expr:
    if x.type == type:
        return x
    if is_float(x.type) or is_float(type):
        return call(f"tl::to<{type}>", type, x)
    if x.integer is not None:
        return integer(x.integer, type)
    return call("bool", type, infix("&", x, integer(1, x.type))) if type == "bool" else call(type, type, x)


def bitcast(x: Expr, type: str) -> Expr:
    return x if x.type == type else call(f"tl::bitcast<{type}>", type, x)


def where(condition: Expr, yes: Expr, no: Expr) -> Expr:
    if condition.integer is not None:
        return yes if condition.integer else no
    return call("tl::where<bool>" if yes.type == "bool" else "tl::where", yes.type, condition, yes, no)


def compare(op: str, a: Expr, b: Expr) -> Expr:
    return Expr(op, "bool", (a, b))


def infix(op: str, a: Expr, b: Expr) -> Expr:
    """Folds the zeros and ones that index arithmetic is full of."""
    x, y = a.integer, b.integer
    if x is not None and y is not None and op in ("+", "-", "*"):
        return integer(x + y if op == "+" else x - y if op == "-" else x * y, a.type)
    if (y == 0 and op in ("+", "-")) or (y == 1 and op in ("*", "/")) or (x == 0 and op in ("*", "/", "%")):
        return a
    if (x == 0 and op == "+") or (x == 1 and op == "*") or (y == 0 and op == "*"):
        return b
    if a.type in ("i8", "i16", "u8", "u16"):  # C++ computes these types as int.
        return call(a.type, a.type, Expr(op, "i32", (a, b)))
    return Expr(op, a.type, (a, b))


def nodes(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Yields each part of the expressions once, and after its arguments."""
    seen: set[Expr] = set()

    def visit(expr: Expr) -> Iterator[Expr]:
        if expr not in seen:
            seen.add(expr)
            for arg in expr.args:
                yield from visit(arg)
            yield expr

    for root in roots:
        yield from visit(root)
