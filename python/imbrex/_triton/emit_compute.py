"""Writes what computes on blocks: element-wise operations, reductions, scans and sorts."""

import math

from imbrex._triton.elementwise import LOWERINGS
from imbrex._triton.emit_control import as_tuple, write_lambda
from imbrex._triton.expression import (
    ONE,
    ZERO,
    Expr,
    Index,
    convert,
    infix,
    integer,
    replaced,
    variable,
)
from imbrex._triton.ir import Operation, unsupported
from imbrex._triton.translation import Emitter, Handler
from imbrex._triton.views import VIEWS

_DEEPEST_SCALAR = 6  # A scalar that is more operations deep than this gets a name.


def _elementwise(emitter: Emitter, operation: Operation) -> None:
    for value in operation.results:
        if not value.shape:
            expr = emitter.compute(value, ())
            is_shared = len(emitter.fusion.reads[value]) > 1 and expr.depth > _DEEPEST_SCALAR // 2
            if expr.args and (value.is_variable or is_shared or expr.depth > _DEEPEST_SCALAR):
                emitter.quote(operation)
                expr = emitter.code.constant(value.name, value.type, emitter.code.text(expr))
            emitter.bind(value, expr)
        elif emitter.fusion.writers.get(value) is operation:
            emitter.quote(operation)
            stored = emitter.allocate(value)
            with emitter.writing(operation):
                emitter.fill(stored, value, operation)
            emitter.bind(value, stored)


def _map(emitter: Emitter, operation: Operation) -> None:
    if operation.attribute("pack") != "1":
        raise unsupported("tl.map_elementwise with a pack of several elements", operation.place)
    emitter.quote(operation)
    emitter.mapped_functions[operation] = write_lambda(emitter, operation.regions[0], "mapped")
    _elementwise(emitter, operation)


def _only_element(emitter: Emitter, operation: Operation) -> None:
    (block,), result = operation.operands, operation.result
    text = emitter.code.text(emitter.element(block, (ZERO,) * len(block.shape)))
    emitter.bind(result, emitter.code.constant(result.name, result.type, text))


def _assign_all(emitter: Emitter, places: list[Expr], text: str) -> None:
    texts = emitter.texts(*places)
    emitter.code.line(f"std::tie({', '.join(texts)}) = {text};" if len(texts) > 1 else f"{texts[0]} = {text};")


def _operands(emitter: Emitter, operation: Operation, index: Index) -> list[str]:
    """Writes the blocks that share the operation's loop, and returns the elements that it combines."""
    others = emitter.also_written(operation, index)
    texts = emitter.texts(*(value for _, value in others), *(emitter.element(x, index) for x in operation.operands))
    for (place, _), text in zip(others, texts, strict=False):
        emitter.code.line(f"{emitter.texts(place)[0]} = {text};")
    return texts[len(others) :]


def _accumulate(emitter: Emitter, operation: Operation, combine: str, axis: int) -> None:
    """Writes a scan, or a reduction along an outer axis. Each slice is combined with the result of the one before."""
    shape, results = operation.operands[0].shape, operation.results
    is_scan, is_reversed = operation.name == "tt.scan", operation.attribute("reverse") == "true"

    def source(index: Index) -> Index:
        return replaced(index, axis, infix("-", integer(shape[axis] - 1), index[axis])) if is_reversed else index

    def places(index: Index) -> list[Expr]:
        return [emitter.place(result, source(index) if is_scan else replaced(index, axis)) for result in results]

    with emitter.loops(replaced(shape, axis, 1)) as index:
        _assign_all(emitter, places(index), as_tuple(results, _operands(emitter, operation, source(index))))
    if shape[axis] > 1:
        with emitter.loops(shape, {axis: 1}, math.prod(shape[axis + 1 :]) > 1) as index:
            before = emitter.texts(*places(replaced(index, axis, infix("-", index[axis], ONE))))
            arguments = [*before, *_operands(emitter, operation, source(index))]
            _assign_all(emitter, places(index), f"{combine}({', '.join(arguments)})")


def _reduce_lines(emitter: Emitter, operation: Operation, combine: str, axis: int) -> None:
    shape, results = operation.operands[0].shape, operation.results
    with emitter.loops(replaced(shape, axis, 1), is_parallel=False) as outer:
        along = variable(emitter.code.free_names("j")[0])
        index = replaced(outer, axis, along)
        element = emitter.function_of(
            along, shape[axis], "element", lambda: as_tuple(results, _operands(emitter, operation, index))
        )
        total = f"tl::reduce<{shape[axis]}>(program, {combine}, {element})"
        _assign_all(emitter, [emitter.place(result, replaced(outer, axis)) for result in results], total)


def _reduce_or_scan(emitter: Emitter, operation: Operation) -> None:
    shape, axis = operation.operands[0].shape, int(operation.attribute("axis"))
    emitter.quote(operation)
    for result in operation.results:
        emitter.declare(result)
    is_along_lines = operation.name == "tt.reduce" and shape[axis] > 1 and math.prod(shape[axis + 1 :]) == 1
    with emitter.writing(operation), emitter.code.scope():
        combine = write_lambda(emitter, operation.regions[0], "combine")
        (_reduce_lines if is_along_lines else _accumulate)(emitter, operation, combine, axis)


def _histogram(emitter: Emitter, operation: Operation) -> None:
    (values, *mask), counts = operation.operands, operation.result
    emitter.quote(operation)
    emitter.declare(counts)
    with emitter.loops(counts.shape) as index:
        emitter.assign([(emitter.stored(counts)[index], ZERO)])
    with emitter.loops(values.shape, is_parallel=False) as index:
        number, *flags = (emitter.element(operand, index) for operand in (values, *mask))
        bin, *tests = emitter.texts(convert(number, "u64"), *flags)
        test = " && ".join([*(f"({test})" for test in tests), f"{bin} < {counts.size}"])
        emitter.code.line(f"if ({test}) ++{emitter.code.part(emitter.stored(counts).buffer, ())}[{bin}];")


def _sort(emitter: Emitter, operation: Operation) -> None:
    (keys,), result = operation.operands, operation.result
    emitter.quote(operation)
    stored, length = emitter.allocate(result), keys.shape[-1]
    emitter.fill(stored, keys)
    spare = emitter.code.buffer("spare", keys.type, (length,))
    with emitter.loops(keys.shape[:-1], is_parallel=False) as outer, emitter.repeating(length * length.bit_length()):
        lines = emitter.code.part(stored.buffer, outer), emitter.code.part(spare, ())
        emitter.code.call(f"tl::sort<{length}, {operation.attribute('count')}>", lines)
    emitter.bind(result, stored)


HANDLERS: dict[str, Handler] = dict.fromkeys([*LOWERINGS, *VIEWS], _elementwise) | {
    "tt.map_elementwise": _map,
    "tt.unsplat": _only_element,
    "tt.reduce": _reduce_or_scan,
    "tt.scan": _reduce_or_scan,
    "tt.histogram": _histogram,
    "imbrex.sort": _sort,
}
