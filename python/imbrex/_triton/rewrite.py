"""Rewrites the IR so that pointers stay analysable, and so that the emitter has fewer cases."""

from collections.abc import Callable
from functools import partial

from imbrex._triton import sorting
from imbrex._triton.builder import Builder
from imbrex._triton.ir import Block, Operation, Region, Value, is_float, is_pointer, walk
from imbrex._triton.rewrite_dots import hoist_packing, rewrite_dot
from imbrex._triton.rewrite_scaled_dots import rewrite_scaled_dot
from imbrex._triton.rewrite_sums import widen_sums
from imbrex._triton.targets import Target

Rewrite = Callable[[Operation], list[Operation]]
_RESULTS = {"tt.load": "loaded", "tt.reduce": "reduced", "tt.scan": "scanned", "tt.dot": "product"}


def _shift(builder: Builder, result: Value, start: Value, offset: Value) -> None:
    spread = builder.define(Value(offset.type, start.shape), "tt.splat", offset)
    builder.define(result, "tt.addptr" if is_pointer(start.type) else "arith.addi", start, spread)


def _as_scalar(value: Value, builder: Builder) -> Value | None:
    """Returns the one number that fills a block, if that is plain to see."""
    match value.definition:
        case Operation(name="tt.splat", operands=[scalar]):
            return scalar
        case Operation(name="arith.constant", text=text):
            return builder.define(Value(value.type), "arith.constant", text=text)
    return None


def _advanced(offset: Value, carried: Value, yielded: Value, builder: Builder) -> Value | None:
    """Returns `offset` plus all that an iteration adds to `carried`, if it adds the same to every element."""
    while yielded is not carried:
        step = yielded.definition
        if step is None or step.name not in ("tt.addptr", "arith.addi"):
            return None
        yielded, increment = step.operands[::-1] if step.operands[1] is carried else step.operands
        if (scalar := _as_scalar(increment, builder)) is None:
            return None
        offset = builder.define(Value(offset.type), "arith.addi", offset, builder.convert(scalar, offset.type))
    return offset


def _carry_offsets(loop: Operation) -> list[Operation]:
    """Makes a loop that advances a block of pointers or indices carry one offset from their start instead."""
    body = loop.regions[0][0]
    end = body.operations[-1]
    before, first, after = Builder(loop.place), Builder(loop.place), Builder(loop.place)
    for number, carried in enumerate(body.arguments[1:]):
        if not carried.shape or is_float(carried.type):
            continue
        name, last = f"{carried.name}_offset", Builder(end.place)
        offset = Value("i64" if is_pointer(carried.type) else carried.type, (), name)
        if (advanced := _advanced(offset, carried, end.operands[number], last)) is None:
            continue
        start, total = loop.operands[3 + number], Value(offset.type, (), name, loop)
        _shift(first, carried, start, offset)
        _shift(after, loop.results[number], start, total)
        loop.operands[3 + number], loop.results[number] = before.constant(0, offset.type), total
        body.arguments[1 + number], end.operands[number] = offset, advanced
        body.operations[-1:-1] = last.operations
    body.operations[:0] = first.operations
    return [*before.operations, loop, *after.operations]


def _split_other(load: Operation) -> list[Operation]:
    """Gives a load one number for all that its mask leaves out. Any other `other` is selected afterwards."""
    result, builder = load.result, Builder(load.place)
    if len(load.operands) < 3 or not result.shape:
        return [load]
    pointer, mask, other = load.operands
    if (scalar := _as_scalar(other, builder)) is not None:
        builder.define(result, "tt.load", pointer, mask, scalar, text=load.text)
    else:
        loaded = builder.define(Value(result.type, result.shape), "tt.load", pointer, mask, text=load.text)
        builder.define(result, "arith.select", mask, loaded, other)
    return builder.operations


def _mark_sort(call: Operation) -> list[Operation]:
    if (symbol := call.strings[-1]).startswith(sorting.SYMBOL):
        call.name, call.text = "imbrex.sort", f"count = {symbol.removeprefix(sorting.SYMBOL)}"
    return [call]


def _rewrite(block: Block, rewrites: dict[str, Rewrite]) -> None:
    operations = []
    for operation in block.operations:
        for inner in (inner for region in operation.regions for inner in region):
            _rewrite(inner, rewrites)
        operations += rewrites[operation.name](operation) if operation.name in rewrites else [operation]
    block.operations = operations


def _name_values(function: Region) -> None:
    """Tells variables from their parts. All have the statement's name, and the variable is the one that outlives it."""
    for user in walk(function):
        for operand in user.operands:
            if operand.name and operand.definition and (user.place != operand.definition.place or not user.results):
                operand.is_variable = True
    for operation in walk(function):
        for result in (result for result in operation.results if not result.is_variable):
            if operation.name in _RESULTS:
                result.name = _RESULTS[operation.name]
            elif result.name and not operation.regions:
                result.name += "_part"


def rewrite(functions: dict[str, Region], target: Target) -> None:
    rewrites: dict[str, Rewrite] = {
        "scf.for": _carry_offsets,
        "tt.load": _split_other,
        "tt.extern_elementwise": _mark_sort,
        "tt.dot": partial(rewrite_dot, target=target),
        "tt.dot_scaled": partial(rewrite_scaled_dot, target=target),
        "tt.reduce": partial(widen_sums, functions=functions),
        "tt.scan": partial(widen_sums, functions=functions),
    }
    for function in list(functions.values()):
        for block in function:
            _rewrite(block, rewrites)
        hoist_packing(function)
        _name_values(function)
