"""Rewrites the IR so that pointers stay analysable, and so that the emitter has fewer cases."""

from imbrex._triton.ir import Block, Operation, Place, Region, Value, is_float, is_pointer, walk

_LONGEST_EXACT_SUM = 1024  # A float's 24 bits hold a sum of so many products of int8 exactly.
_RESULTS = {"tt.load": "loaded", "tt.reduce": "reduced", "tt.scan": "scanned", "tt.dot": "product"}


class _Builder:
    def __init__(self, place: Place | None) -> None:
        self.place = place
        self.operations: list[Operation] = []

    def define(self, result: Value, name: str, *operands: Value, text: str = "") -> Value:
        self.operations.append(Operation(name, list(operands), [result], self.place, text))
        return result

    def zero(self, type: str, shape: tuple[int, ...] = ()) -> Value:
        return self.define(Value(type, shape), "arith.constant", text="0")

    def convert(self, value: Value, type: str) -> Value:
        return value if value.type == type else self.define(Value(type, value.shape), "imbrex.convert", value)

    def shift(self, result: Value, start: Value, offset: Value) -> None:
        spread = self.define(Value(offset.type, start.shape), "tt.splat", offset)
        self.define(result, "tt.addptr" if is_pointer(start.type) else "arith.addi", start, spread)


def _as_scalar(value: Value, builder: _Builder) -> Value | None:
    """Returns the one number that fills a block, if that is plain to see."""
    match value.definition:
        case Operation(name="tt.splat", operands=[scalar]):
            return scalar
        case Operation(name="arith.constant", text=text):
            return builder.define(Value(value.type), "arith.constant", text=text)
    return None


def _advanced(offset: Value, carried: Value, yielded: Value, builder: _Builder) -> Value | None:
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
    before, first, after = _Builder(loop.place), _Builder(loop.place), _Builder(loop.place)
    for number, carried in enumerate(body.arguments[1:]):
        if not carried.shape or is_float(carried.type):
            continue
        name, last = f"{carried.name}_offset", _Builder(end.place)
        offset = Value("i64" if is_pointer(carried.type) else carried.type, (), name)
        if (advanced := _advanced(offset, carried, end.operands[number], last)) is None:
            continue
        start, total = loop.operands[3 + number], Value(offset.type, (), name, loop)
        first.shift(carried, start, offset)
        after.shift(loop.results[number], start, total)
        loop.operands[3 + number], loop.results[number] = before.zero(offset.type), total
        body.arguments[1 + number], end.operands[number] = offset, advanced
        body.operations[-1:-1] = last.operations
    body.operations[:0] = first.operations
    return [*before.operations, loop, *after.operations]


def _widen_dot(dot: Operation) -> list[Operation]:
    """Converts a dot's operands to floats, which the micro-kernels multiply and which hold narrower types exactly."""
    (a, b, addend), result, builder = dot.operands, dot.result, _Builder(dot.place)
    is_exact = is_float(result.type) or a.shape[-1] <= _LONGEST_EXACT_SUM
    type = "f32" if is_exact and result.type != "f64" else result.type
    a, b = builder.convert(a, type), builder.convert(b, type)
    if type == result.type:
        builder.define(result, "tt.dot", a, b, addend)
    elif is_float(result.type):
        total = builder.define(Value(type, result.shape), "tt.dot", a, b, builder.convert(addend, type))
        builder.define(result, "imbrex.convert", total)
    else:
        product = builder.define(Value(type, result.shape), "tt.dot", a, b, builder.zero(type, result.shape))
        builder.define(result, "arith.addi", addend, builder.convert(product, result.type))
    return builder.operations


def _split_other(load: Operation) -> list[Operation]:
    """Gives a load one number for all that its mask leaves out. Any other `other` is selected afterwards."""
    result, builder = load.result, _Builder(load.place)
    if len(load.operands) < 3 or not result.shape:
        return [load]
    pointer, mask, other = load.operands
    if (scalar := _as_scalar(other, builder)) is not None:
        builder.define(result, "tt.load", pointer, mask, scalar, text=load.text)
    else:
        loaded = builder.define(Value(result.type, result.shape), "tt.load", pointer, mask, text=load.text)
        builder.define(result, "arith.select", mask, loaded, other)
    return builder.operations


_REWRITES = {"scf.for": _carry_offsets, "tt.dot": _widen_dot, "tt.load": _split_other}


def _rewrite(block: Block) -> None:
    operations = []
    for operation in block.operations:
        for inner in (inner for region in operation.regions for inner in region):
            _rewrite(inner)
        operations += _REWRITES[operation.name](operation) if operation.name in _REWRITES else [operation]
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


def rewrite(function: Region) -> None:
    for block in function:
        _rewrite(block)
    _name_values(function)
