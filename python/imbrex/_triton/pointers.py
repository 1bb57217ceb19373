"""Finds what a load or a store does along one line of its block: a start and a stride, and a range that is live."""

from functools import cache
from typing import NamedTuple

from imbrex._triton.expression import ZERO, Expr, call, convert, infix, integer, nodes
from imbrex._triton.ir import Operation, Region, Value, bytes_of, is_pointer, walk

UNKNOWN = -1
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


def _long(x: Expr | int) -> Expr:
    return integer(x, "i64") if isinstance(x, int) else convert(x, "i64")


def stride(root: Expr, along: Expr) -> Expr | None:
    """Returns how much `root` grows with each step of the loop variable `along`, or None if that varies."""

    @cache
    def of(expr: Expr) -> Expr | None:
        if expr is along or along.op not in expr.variables:
            return _long(int(expr is along))
        if expr.type not in ("i32", "i64") and not is_pointer(expr.type):
            return None
        match expr.op, expr.args:
            case "i64", [x] if x.type == "i32":
                return of(x)
            case "+" | "-", [a, b] if (left := of(a)) and (right := of(b)):
                return infix(str(expr.op), left, right)
            case "*", [a, b]:
                x, factor = (a, b) if along.op in a.variables else (b, a)
                return infix("*", step, _long(factor)) if along.op not in factor.variables and (step := of(x)) else None
            case str(op), [x] if op.startswith("tl::bitcast") and is_pointer(x.type) and is_pointer(expr.type):
                return of(x) if bytes_of(x.type[:-1]) == bytes_of(expr.type[:-1]) else None
        return None

    return of(root)


def at_start(root: Expr, along: Expr) -> Expr:
    """Returns the value where `along` is zero, for an expression that has a `stride`."""
    found = {along: ZERO}
    for expr in nodes([root]):
        if expr is along:
            continue
        if along.op not in expr.variables:
            found[expr] = expr
        elif len(args := tuple(found[arg] for arg in expr.args)) == 2:
            found[expr] = infix(str(expr.op), *args)
        else:
            found[expr] = _long(args[0]) if expr.op == "i64" else Expr(expr.op, expr.type, args)
    return found[root]


def base_and_offset(pointer: Expr, along: Expr) -> tuple[Expr, Expr]:
    """Splits a pointer with no `stride` into the part that is the same along the line, and the part that is not."""
    offsets = []
    start = pointer
    while start.op == "+" and along.op in start.variables:
        start, offset = start.args
        offsets.append(offset)
    if along.op in start.variables:
        return ZERO, pointer
    varying = [offset for offset in offsets if along.op in offset.variables]
    for offset in offsets:
        start = start if offset in varying else infix("+", start, offset)
    total = varying[0]
    for offset in varying[1:]:
        total = infix("+", _long(total), _long(offset))
    return start, total


def varying_terms(offset: Expr, along: Expr) -> list[Expr]:
    """Returns the terms of a sum that change along a line."""
    if along.op not in offset.variables:
        return []
    if offset.op == "+" or (offset.op == "i64" and offset.args[0].type == "i32"):
        return [term for part in offset.args for term in varying_terms(part, along)]
    return [offset]


class Mask(NamedTuple):
    limits: list[tuple[str, Expr]]  # Each is a method of tl::Range, with its argument.
    flags: Expr | None  # This much is left to test for each element.


def _limit(condition: Expr, along: Expr) -> tuple[str, Expr] | None:
    if along.op not in condition.variables:
        return "when", condition
    if not isinstance(condition.op, str) or condition.op not in _MIRRORED:
        return None
    (a, b), relation = condition.args, condition.op
    left, right = stride(a, along), stride(b, along)
    slope = infix("-", left, right).integer if left and right else None
    if slope not in (1, -1) or is_pointer(a.type):
        return None
    if slope == -1:
        a, b, relation = b, a, _MIRRORED[relation]
    bound, start = _long(at_start(b, along)), _long(at_start(a, along))
    may_overflow = a.type != "i32" and start.integer != 0
    crossing = call("tl::difference", "i64", bound, start) if may_overflow else infix("-", bound, start)
    return {"<": "below", "<=": "up_to", ">": "above", ">=": "from"}[relation], crossing


def split_mask(mask: Expr, along: Expr) -> Mask:
    limits, flags, pending = [], None, [mask]
    while pending:
        condition = pending.pop()
        if condition.op == "&" and along.op in condition.variables:
            pending += dict.fromkeys(reversed(condition.args))
        elif limit := _limit(condition, along):
            limits.append(limit)
        else:
            flags = infix("&", flags, condition) if flags else condition
    return Mask(limits, flags)


def _flows(operation: Operation, around: Region, functions: dict[str, Region]) -> list[tuple[list[Value], list[Value]]]:
    """Returns pairs of lists: values that an operation passes on, and the values that receive them, one for one."""
    operands, results = operation.operands, operation.results
    blocks = [region[0] for region in operation.regions if region]
    ends = [block.operations[-1].operands for block in blocks]
    match operation.name:
        case "scf.for":
            return [(given, to) for given in (operands[3:], ends[0]) for to in (blocks[0].arguments[1:], results)]
        case "scf.while":
            first, second = (block.arguments for block in blocks)
            return [(operands, first), (ends[1], first), (ends[0][1:], second), (ends[0][1:], results)]
        case "scf.if":
            return [(end, results) for end in ends]
        case "tt.call":
            callee = functions[operation.text]
            returned = [block.operations[-1].operands for block in callee if not block.operations[-1].successors]
            return [(operands, callee[0].arguments), *((values, results) for values in returned)]
        case "cf.br" | "cf.cond_br":
            arguments = [argument for number in operation.successors for argument in around[number].arguments]
            return [(operands[len(operands) - len(arguments) :], arguments)]
    return [([operand] * len(results), results) for operand in operands]


def origins(functions: dict[str, Region], kernel: str) -> dict[Value, set[int]]:
    """Returns the numbers of the kernel's arguments that each pointer may come from. UNKNOWN is any other source."""
    flows = [
        (source, target)
        for function in functions.values()
        for region in [function, *(region for operation in walk(function) for region in operation.regions)]
        for operation in (operation for block in region for operation in block.operations)
        for sources, targets in _flows(operation, region, functions)
        for source, target in zip(sources, targets, strict=True)
        if is_pointer(source.type) and is_pointer(target.type) and operation.name != "tt.load"
    ]
    found: dict[Value, set[int]] = {source: {UNKNOWN} for source, _ in flows} | {target: set() for _, target in flows}
    found |= {argument: {number} for number, argument in enumerate(functions[kernel][0].arguments)}
    while any(found[source] - found[target] for source, target in flows):
        for source, target in flows:
            found[target] |= found[source]
    return found
