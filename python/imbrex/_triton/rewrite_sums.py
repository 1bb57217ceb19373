"""Makes a reduction or a scan of narrow floats keep its partial results wide, and round only at the end.

A bfloat16 sum that takes one element after another stops growing at 256 times their size, unlike a GPU's tree of sums.
"""

import copy

from imbrex._triton.builder import Builder
from imbrex._triton.ir import Block, Operation, Region, Value, bytes_of, is_float, walk

_LONGEST_IN_FLOAT = 4096  # A chain of so many additions of floats loses less than one rounding to float16 does.
_LANES = 64  # A long line is reduced in so many chains.
_SEE_THE_BITS = (
    *("arith.bitcast", "tt.bitcast", "tt.extern_elementwise"),
    *("tt.load", "tt.store", "tt.atomic", "tt.print"),
)
_ROUNDING = "arith.addf", "arith.subf", "arith.mulf", "arith.divf", "math.", "tt.precise", "tt.extern_elementwise"


def _blocks(region: Region) -> list[Block]:
    return [*region, *(block for each in walk(region) for inner in each.regions for block in inner)]


def _partial_results(region: Region, narrow: set[str]) -> set[Value]:
    """Returns the values of a function that may depend on its narrow arguments."""
    found = {value for block in _blocks(region) for value in block.arguments if value.type in narrow}
    for operation in walk(region):
        if operation.regions or operation.name == "tt.call" or not found.isdisjoint(operation.operands):
            found.update(operation.results)
    return found


def _rounds(region: Region, narrow: set[str], functions: dict[str, Region]) -> bool:
    """Says whether a function does arithmetic on them. One that only chooses, or works on bits, is exact as it is."""
    partial = _partial_results(region, narrow)
    return any(
        _rounds(functions[operation.text], {each.type for each in partial}, functions)
        if operation.name == "tt.call"
        else operation.name.startswith(_ROUNDING) and not partial.isdisjoint(operation.operands)
        for operation in walk(region)
    )


def _keep_narrow(operation: Operation, types: dict[Value, str]) -> list[Operation]:
    """Gives an operation the operands and results of their first `types`, and converts to and from them."""
    before, after = Builder(operation.place), Builder(operation.place)
    operation.operands = [before.convert(each, types.get(each, each.type)) for each in operation.operands]
    for number, result in enumerate(operation.results):
        if result in types:
            operation.results[number] = narrow = Value(types[result], result.shape, definition=operation)
            after.define(result, "imbrex.convert", narrow)
    return [*before.operations, operation, *after.operations]


def _widen(region: Region, narrow: set[str], wide: str, functions: dict[str, Region]) -> None:
    """Makes a function of scalars keep in `wide` each partial result that had one of the `narrow` types."""
    partial = _partial_results(region, narrow)
    types = {value: value.type for value in partial if value.type in narrow}
    for value in types:
        value.type = wide
    for block in _blocks(region):
        operations = []
        for operation in block.operations:
            is_apart = bool(operation.results) and partial.isdisjoint(operation.results)
            if is_apart or operation.name.startswith(_SEE_THE_BITS):
                operations += _keep_narrow(operation, types)
                continue
            captured = Builder(operation.place)
            operation.operands = [captured.convert(x, wide) if x.type in narrow else x for x in operation.operands]
            operations += [*captured.operations, operation]
            if operation.name == "tt.call":  # Other callers may need the function as it is.
                callee, operation.text = copy.deepcopy(functions[operation.text]), f"{operation.text} {len(functions)}"
                functions[operation.text] = callee
                _widen(callee, narrow, wide, functions)
        block.operations = operations


def widen_sums(operation: Operation, functions: dict[str, Region]) -> list[Operation]:
    narrow = {each.type for each in operation.operands if is_float(each.type) and bytes_of(each.type) < 4}
    if not (narrow and _rounds(operation.regions[0], narrow, functions)):
        return [operation]
    shape, axis = operation.operands[0].shape, int(operation.attribute("axis"))
    is_along_lines = operation.name == "tt.reduce" and axis == len(shape) - 1
    wide = "f32" if shape[axis] // (_LANES if is_along_lines else 1) <= _LONGEST_IN_FLOAT else "f64"
    _widen(operation.regions[0], narrow, wide, functions)
    before, after = Builder(operation.place), Builder(operation.place)
    operation.operands = [before.convert(each, wide) if each.type in narrow else each for each in operation.operands]
    for number, result in enumerate(operation.results):
        if result.type in narrow:
            operation.results[number] = total = Value(wide, result.shape, definition=operation)
            after.define(result, "imbrex.convert", total)
    return [*before.operations, operation, *after.operations]
