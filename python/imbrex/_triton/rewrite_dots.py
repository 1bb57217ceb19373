"""Rewrites `tl.dot` as a product of the types that a target multiplies."""

import re

from imbrex._triton.builder import Builder
from imbrex._triton.ir import Block, Operation, Region, Value, is_float, walk
from imbrex._triton.targets import Target

NARROW = "i8", "f16", "bf16"
PACKED_MULTIPLE = 16  # Narrow factors are packed in whole vectors, so K and the columns must be multiples of this.
_LONGEST_EXACT_SUM = 1024  # A float's 24 bits hold a sum of so many products of int8 exactly.
_SIDES = "left", "right"


def _can_pack(target: Target, columns: int, size_k: int) -> bool:
    return target.packs_factors and columns % PACKED_MULTIPLE == size_k % PACKED_MULTIPLE == 0


def _factor_type(a: Value, b: Value, result: Value, target: Target) -> str:
    """Returns the narrowest type that holds both factors exactly, among those that the target can multiply them in."""
    types = {"bf16" if factor.type.startswith("f8") else factor.type for factor in (a, b)}
    if "f64" in (*types, result.type):
        return "f64"
    if len(types) == 1 and _can_pack(target, columns=b.shape[-1], size_k=a.shape[-1]):
        return types.pop()
    return "f32" if is_float(result.type) or a.shape[-1] <= _LONGEST_EXACT_SUM else result.type


def is_zero(block: Value) -> bool:
    definition = block.definition
    return bool(definition and definition.name == "arith.constant" and re.match(r"dense<0[.0e+]*>", definition.text))


def multiply(builder: Builder, a: Value, b: Value, addend: Value | None, result: Value, target: Target) -> None:
    """Defines `result` by a dot. That has no third operand if there is nothing to add."""
    type = _factor_type(a, b, result, target)
    sums = {"i8": "i32", "f16": "f32", "bf16": "f32"}.get(type, type)
    text = f"type = {type}, rows = {result.shape[-2]}, columns = {result.shape[-1]}, size_k = {a.shape[-1]}"
    factors = []
    for side, factor in zip(_SIDES, (a, b), strict=True):
        if type == "bf16" and factor.type != type:
            factor = builder.define(Value(type, factor.shape), "imbrex.upper_half", builder.convert(factor, "f32"))
        factor = builder.convert(factor, type)
        if type != sums:
            factor = builder.define(Value("f32", factor.shape, side), "imbrex.pack", factor, text=f"{side} : {text}")
        factors.append(factor)

    if addend and is_float(sums) != is_float(result.type):  # The addend may be too large for a float to hold.
        product = builder.define(Value(sums, result.shape), "tt.dot", *factors, text=text)
        builder.define(result, "arith.addi", addend, builder.convert(product, result.type))
        return
    addends = [] if addend is None or is_zero(addend) else [builder.convert(addend, sums)]
    total = builder.define(
        result if sums == result.type else Value(sums, result.shape), "tt.dot", *factors, *addends, text=text
    )
    if total is not result:
        builder.define(result, "imbrex.convert", total)


def rewrite_dot(dot: Operation, target: Target) -> list[Operation]:
    (a, b, addend), builder = dot.operands, Builder(dot.place)
    multiply(builder, a, b, addend, dot.result, target)
    return builder.operations


def _hoist_from(loop: Operation) -> list[Operation]:
    """Takes out of a loop the work on each factor that it does not change, and returns that work."""
    blocks = [block for operation in walk([Block([], [loop])]) for region in operation.regions for block in region]
    changing = {value for block in blocks for value in block.arguments}
    changing |= {value for block in blocks for operation in block.operations for value in operation.results}

    def preparation(value: Value) -> list[Operation] | None:
        """Returns the loop's operations that prepare a factor, or None if they need anything else from the loop."""
        if value not in changing:
            return []
        made = value.definition
        if made is None or not (made.name.startswith("imbrex.") or made.name == "tt.trans"):
            return None
        earlier = [preparation(operand) for operand in made.operands]
        return None if None in earlier else [*(step for steps in earlier for step in steps or ()), made]

    hoisted: list[Operation] = []
    for dot in (operation for block in blocks for operation in block.operations if operation.name == "tt.dot"):
        for number, side in enumerate(_SIDES):
            factor = dot.operands[number]
            if (steps := preparation(factor)) is None:
                continue
            hoisted += [step for step in dict.fromkeys(steps) if step not in hoisted]
            if not (factor.definition and factor.definition.name == "imbrex.pack"):
                dot.operands[number] = packed = Value(factor.type, factor.shape, side)
                hoisted.append(Operation("imbrex.pack", [factor], [packed], dot.place, f"{side} : {dot.text}"))
    for block in blocks:
        block.operations = [operation for operation in block.operations if operation not in hoisted]
    return hoisted


def hoist_packing(region: Region) -> None:
    """Packs each factor before the outermost loop that does not change it, as attention's queries are."""
    for block in region:
        operations = []
        for operation in block.operations:
            operations += _hoist_from(operation) if operation.name in ("scf.for", "scf.while") else []
            operations.append(operation)
            for inner in operation.regions:
                hoist_packing(inner)
        block.operations = operations
