"""Reads element-wise arithmetic as algebra, so that a rule need not list every way to write a formula."""

import math
from itertools import zip_longest
from typing import Any

from torch.fx import Node

from imbrex._graph.rules.nodes import match

Polynomial = list[float]  # coefficients, from the constant upwards


def _is_constant(value: Any) -> bool:
    return isinstance(value, int | float)


def factors(node: Any, depth: int = 2) -> tuple[float, list[Node]]:
    """`node` as a constant times other nodes. A product that is also used elsewhere stays whole."""
    if _is_constant(node):
        return node, []
    if depth > 0 and isinstance(node, Node) and (depth == 2 or len(node.users) == 1):
        if operands := match(node, "mul", "input other"):
            (a, left), (b, right) = (factors(operand, depth - 1) for operand in operands)
            return a * b, left + right
        if (operands := match(node, "div", "input other")) and _is_constant(operands[1]) and operands[1] != 0:
            constant, nodes = factors(operands[0], depth - 1)
            return constant / operands[1], nodes
    return 1, [node]


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    product = [0.0] * (len(a) + len(b) - 1)
    for i, x in enumerate(a):
        for j, y in enumerate(b):
            product[i + j] += x * y
    return product


def polynomial(node: Any, x: Node, depth: int = 6) -> Polynomial | None:
    """`node` as a polynomial in `x`, if it is a small one."""
    if node is x or _is_constant(node):
        return [0.0, 1.0] if node is x else [node]
    if depth == 0:
        return None
    power = match(node, "pow", "input exponent") or ((base := match(node, "square")) and [*base, 2])
    if power and power[1] in (2, 3) and (inner := polynomial(power[0], x, depth - 1)):
        return _times(inner, inner) if power[1] == 2 else _times(inner, _times(inner, inner))
    for name in "add", "mul":
        if operands := match(node, name, "input other"):
            a, b = (polynomial(operand, x, depth - 1) for operand in operands)
            if a and b:
                return _times(a, b) if name == "mul" else [p + q for p, q in zip_longest(a, b, fillvalue=0.0)]
    return None


def is_close(found: Polynomial | None, wanted: Polynomial) -> bool:
    """Compares to float32's precision, because constants are often typed with eight or ten digits."""
    return found is not None and all(
        math.isclose(a, b, rel_tol=1e-7) for a, b in zip_longest(found, wanted, fillvalue=0)
    )
