"""Writes products of blocks, with the packing and the decoding of their factors."""

import math

from imbrex._triton.expression import (
    ONE,
    Expr,
    Index,
    any_index,
    call,
    compare,
    convert,
    infix,
    integer,
    nodes,
    real,
    replaced,
    where,
    zero,
)
from imbrex._triton.ir import Operation, Value
from imbrex._triton.rewrite_dots import NARROW, PACKED_MULTIPLE
from imbrex._triton.scratch import Buffer
from imbrex._triton.translation import Emitter, Handler, Stored

Order = tuple[int, ...]
_SMALLEST_NORMAL = 2.0**-126


def _straight(value: Value) -> Order:
    return tuple(range(len(value.shape)))


def _order_of(emitter: Emitter, value: Value) -> Order:
    """Returns the order in which a matrix is computed fastest: by columns if what it reads lies that way."""
    *batch, rows, columns = _straight(value)
    index = any_index(value.shape)
    parts = nodes([emitter.element(value, index)])
    adjacent = [part.args[-1] for part in parts if isinstance(part.op, Buffer) and len(part.args) > 1]
    is_turned = index[rows] in adjacent and index[columns] not in adjacent
    return (*batch, columns, rows) if is_turned else _straight(value)


def _in_memory(emitter: Emitter, value: Value, order: Order) -> Stored:
    element = emitter.element(value, any_index(value.shape))
    if not (isinstance(element.op, Buffer) and emitter.is_in(value, stored := Stored(element.op, order))):
        emitter.fill(stored := emitter.allocate(Value(value.type, value.shape, value.name or "factor"), order), value)
    return stored


def _for_each_matrix(emitter: Emitter, shape: tuple[int, ...], call: str, *blocks: Stored, work: int = 1) -> None:
    """Writes a call for each matrix of a batch. It has a gap for the blocks, and counts as `work` elements."""
    with emitter.loops(shape[:-2], is_parallel=False) as batch, emitter.repeating(work):
        emitter.code.line(call.format(", ".join(emitter.code.part(block.buffer, batch) for block in blocks)))


def _row_major(emitter: Emitter, value: Value) -> Stored:
    """Puts a wide factor in memory. A column-major one is computed as it lies, and then transposed."""
    stored = _in_memory(emitter, value, _order_of(emitter, value) if value.type == "f32" else _straight(value))
    if stored.order == _straight(value):
        return stored
    transposed = emitter.allocate(Value(value.type, value.shape, value.name or "factor"))
    function = f"tl::transpose<{value.shape[-2]}, {value.shape[-1]}>"
    _for_each_matrix(emitter, value.shape, function + "(program, {});", transposed, stored)
    return transposed


def _sizes(operation: Operation) -> list[int]:
    return [int(operation.attribute(name)) for name in ("rows", "columns", "size_k")]


def _narrow_dot(operation: Operation) -> str:
    return f"tl::NarrowDot<{operation.attribute('type')}, {', '.join(map(str, _sizes(operation)))}>"


def _pack(emitter: Emitter, pack: Operation) -> None:
    (value,), side = pack.operands, pack.keywords[0]
    emitter.quote(pack)
    if value.type not in NARROW:
        return emitter.bind(pack.result, _row_major(emitter, value))
    has_whole_vectors = value.shape[-2] % PACKED_MULTIPLE == 0
    stored = _in_memory(emitter, value, _order_of(emitter, value) if has_whole_vectors else _straight(value))
    packed, is_turned = emitter.allocate(pack.result), stored.order != _straight(value)
    function = f"{_narrow_dot(pack)}::pack_{side}<{str(is_turned).lower()}>"
    if stored.buffer.pointer:
        emitter.code.scratch.use(stored.buffer)
        _for_each_matrix(emitter, value.shape, f"{function}(program, {{}}, {stored.buffer.pointer});", packed)
    else:
        _for_each_matrix(emitter, value.shape, function + "(program, {});", packed, stored)
    emitter.bind(pack.result, packed)


def _dot(emitter: Emitter, dot: Operation) -> None:
    (a, b, *addend), result, sizes = dot.operands, dot.result, _sizes(dot)
    emitter.quote(dot)
    total = emitter.allocate(result)
    factors = _row_major(emitter, a), _row_major(emitter, b)
    if addend and not emitter.is_in(addend[0], total):
        emitter.fill(total, addend[0])
    is_narrow = dot.attribute("type") in NARROW
    function = f"{_narrow_dot(dot)}::multiply" if is_narrow else f"tl::dot<{', '.join(map(str, sizes))}>"
    statement = f"{function}(program, {{}}, tl::{'adding' if addend else 'overwriting'});"
    _for_each_matrix(emitter, result.shape, statement, total, *factors, work=math.prod(sizes) // 16)
    emitter.bind(result, total)


def _scaled(number: Expr, scale: Expr, type: str) -> Expr:
    """Returns a number times its scale, or infinity if that is too small for `type` to hold all its digits."""
    if type == "f64":
        return infix("*", convert(number, type), convert(scale, type))
    scaled = infix("*", number, scale)
    is_tiny = compare("<", call("tl::abs", "f32", scaled), real(_SMALLEST_NORMAL, "f32"))
    return where(infix("&", is_tiny, compare("!=", number, zero("f32"))), real(math.inf, "f32"), scaled)


def _decode(emitter: Emitter, decode: Operation) -> None:
    """Writes a factor of `tl.dot_scaled` times its scales. K has two loops, so that the inner one has one scale."""
    (codes, *scales), result = decode.operands, decode.result
    k_axis, paired_axis = int(decode.attribute("k_axis")), int(decode.attribute("paired_axis"))
    emitter.quote(decode)
    order = _order_of(emitter, codes)
    stored_scales = [_in_memory(emitter, each, order) for each in scales]
    stored = emitter.allocate(result, order)
    groups = scales[0].shape[k_axis] if scales else 1
    group_codes, position = codes.shape[k_axis] // groups, order.index(k_axis)

    def elements(index: Index) -> list[tuple[Index, Expr]]:
        code = emitter.element(codes, index)
        if codes.type != "i8":
            return [(index, convert(code, "f32"))]
        byte, first = convert(convert(code, "u8"), "u32"), infix("*", index[paired_axis], integer(2))
        halves = (first, byte), (infix("+", first, ONE), infix(">>", byte, integer(4)))
        return [(replaced(index, paired_axis, at), call("tl::from_e2m1", "f32", half)) for at, half in halves]

    with emitter.loops(replaced(tuple(codes.shape[axis] for axis in order), position, groups, group_codes)) as own:
        group, within = own[position : position + 2]
        joined = (*own[:position], infix("+", infix("*", group, integer(group_codes)), within), *own[position + 2 :])
        assignments = []
        for index, number in elements(tuple(joined[order.index(axis)] for axis in _straight(codes))):
            for each in stored_scales:
                number = _scaled(number, each[replaced(index, k_axis, group)], result.type)
            is_narrow = result.type == "bf16"
            number = call("tl::upper_half", "bf16", number) if is_narrow else convert(number, result.type)
            assignments.append((stored[index], number))
        emitter.assign(assignments)
    emitter.bind(result, stored)


HANDLERS: dict[str, Handler] = {"tt.dot": _dot, "imbrex.pack": _pack, "imbrex.decode": _decode}
