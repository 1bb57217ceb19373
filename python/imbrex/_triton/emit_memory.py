"""Writes loads, stores and atomics. A block is moved a line at a time, along the axis on which it is contiguous."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from imbrex._triton import pointers
from imbrex._triton.code import string_literal
from imbrex._triton.emitter import Emitter, Handler
from imbrex._triton.expression import ONE, ZERO, Expr, Index, variable, zero
from imbrex._triton.ir import Operation, Value, bytes_of, unsupported

_SHORTEST_PREFETCH = 64  # bytes in a line
_ATOMICS = {"fadd": "add", "exch": "exchange"}


def _begin(emitter: Emitter, operation: Operation) -> None:
    pointer = operation.operands[0]
    emitter.quote(operation)
    if emitter.target == "checked":
        origins = emitter.origins.get(pointer, {pointers.UNKNOWN})
        numbers = [] if pointers.UNKNOWN in origins else sorted(origins)
        place = string_literal(str(operation.place))
        emitter.code.line(f"program.locate({place}, {{{', '.join(map(str, numbers))}}});")
    if emitter.target == "sim-sunway" and "atomic" in operation.name:
        raise unsupported("atomics on Sunway, whose compute cores reach memory by DMA", operation.place)
    if emitter.target == "sim-sunway" and bytes_of(pointer.type[:-1]) < 4:
        raise unsupported(f"a load or store of {pointer.type[:-1]} on Sunway, whose DMA moves words", operation.place)


def _prefetch_next(emitter: Emitter, pointer: Value, axis: int) -> None:
    """Tells the CPU where an access's lines lie, so that it can prefetch those of its next run."""
    origin, lines = (ZERO,) * len(pointer.shape), 1
    addresses = [emitter.element(pointer, origin)]
    if outer := [each for each, size in enumerate(pointer.shape) if each != axis and size > 1]:
        lines = pointer.shape[outer[-1]]
        addresses.append(emitter.element(pointer, (*origin[: outer[-1]], ONE, *origin[outer[-1] + 1 :])))
    function = f"program.prefetch_next<{next(emitter.accesses)}, {lines}, {pointer.shape[axis]}>"
    emitter.code.call(function, emitter.code.texts(*addresses))


def _line_axis(emitter: Emitter, pointer: Value) -> int:
    """That on which the elements are adjacent, or may be: what has no stride often is, as `columns % n` is."""
    index = tuple(variable(str(axis)) if size > 1 else ZERO for axis, size in enumerate(pointer.shape))
    address = emitter.element(pointer, index)
    axes = [axis for axis in reversed(range(len(index))) if index[axis] is not ZERO] or [len(index) - 1]
    strides = {axis: pointers.stride(address, index[axis]) for axis in axes}
    likely = [axis for axis, stride in strides.items() if stride and stride.integer == 1]
    likely += [axis for axis, stride in strides.items() if not stride]
    if likely and emitter.is_cpu and pointer.shape[likely[0]] * bytes_of(pointer.type[:-1]) >= _SHORTEST_PREFETCH:
        _prefetch_next(emitter, pointer, likely[0])
    return (likely or axes)[0]


class _Line(NamedTuple):
    outer: Index  # with zero on the line's own axis
    access: list[str]  # the address and the live range
    flags: list[str]  # the rest of the mask, if there is any
    function_of: Callable[[Value], str]


@contextmanager
def _lines(emitter: Emitter, pointer: Value, mask: Value | None, axis: int) -> Iterator[_Line]:
    length, shape = pointer.shape[axis], (*pointer.shape[:axis], 1, *pointer.shape[axis + 1 :])
    with emitter.loops(shape, is_parallel=False) as outer:
        along = variable(emitter.code.free_names("j")[0])
        index = (*outer[:axis], along if length > 1 else ZERO, *outer[axis + 1 :])

        def function(hint: str, expr: Expr) -> str:
            return emitter.function_of(along, length, hint, lambda: emitter.texts(expr)[0])

        address = emitter.element(pointer, index)
        limits, flags = pointers.split_mask(emitter.element(mask, index), along) if mask else ([], None)
        if stride := pointers.stride(address, along):
            parts = [pointers.at_start(address, along), stride]
            start, step, *bounds = emitter.code.texts(*parts, *(bound for _, bound in limits))
            access = f"tl::contiguous({start})" if stride.integer == 1 else f"tl::strided({start}, {step})"
        else:
            base, offset = pointers.base_and_offset(address, along)
            start, *bounds = emitter.code.texts(base, *(bound for _, bound in limits))
            access = f"tl::indexed({start}, {function('offset', offset)})"
        live = "".join(f".{method}({bound})" for (method, _), bound in zip(limits, bounds, strict=True))
        yield _Line(
            outer,
            [access, f"tl::Range{{0, {length}}}{live}"],
            [function("is_live", flags)] if flags else [],
            lambda value: function("value", emitter.element(value, index)),
        )


def _for_each_live(
    emitter: Emitter, operation: Operation, operands: list[Value], mask: Value | None, access: str
) -> None:
    """One element after another. `access` is a call with a gap for the operands. Masked results are zero."""
    shape, results = operands[0].shape, operation.results
    keeps = bool(results and emitter.fusion.reads[operation.result])
    if keeps:
        emitter.declare(operation.result)
    with emitter.loops(shape, is_parallel=False) as index:
        others = operation.operands[2:] if operation.name == "tt.load" else []
        values = [*operands, *[mask] * (mask is not None), *others]
        texts = emitter.texts(*(emitter.element(value, index) for value in values if value))
        text, rest = access.format(", ".join(texts[: len(operands)])), texts[len(operands) :]
        if rest[:1] == ["true"]:
            rest = []
        if keeps:
            place = emitter.stored(operation.result)[index] if shape else emitter.element(operation.result)
            other = rest[1] if len(rest) > 1 else emitter.code.text(zero(operation.result.type))
            emitter.code.line(f"{emitter.texts(place)[0]} = {f'{rest[0]} ? {text} : {other}' if rest else text};")
        else:
            emitter.code.line(f"if ({rest[0]}) {text};" if rest else f"{text};")


def _optional(operation: Operation, number: int) -> Value | None:
    return operation.operands[number] if number < len(operation.operands) else None


def _load(emitter: Emitter, load: Operation) -> None:
    pointer, mask, other, result = load.operands[0], _optional(load, 1), _optional(load, 2), load.result
    _begin(emitter, load)
    if not result.shape:
        is_volatile = load.attribute("isVolatile") == "true" and emitter.target != "sim-sunway"
        access = "tl::atomic_load(program, tl::acquire, {})" if is_volatile else "program.read({})"
        return _for_each_live(emitter, load, [pointer], mask, access)
    axis = _line_axis(emitter, pointer)
    others = [each for each in range(len(result.shape)) if each != axis]
    may_stay = emitter.is_cpu and not others and result in emitter.fusion.undisturbed
    stored = emitter.allocate(replace(result, name=f"{result.name}_copy") if may_stay else result, [*others, axis])
    filler = emitter.scalar(other) if other else emitter.code.text(zero(result.type))
    with _lines(emitter, pointer, mask, axis) as line, emitter.repeating(result.shape[axis]):
        to = emitter.code.part(stored.buffer, tuple(line.outer[each] for each in others))
        function = f"tl::load<{result.shape[axis]}>"
        if may_stay:
            stored.buffer.pointer = emitter.code.name(result.name)
            function = f"const auto* {stored.buffer.pointer} = tl::view<{result.size}>"
        emitter.code.call(function, ["program", to, *line.access, filler, *line.flags])
    emitter.bind(result, stored)


def _store(emitter: Emitter, store: Operation) -> None:
    (pointer, value), mask = store.operands[:2], _optional(store, 2)
    _begin(emitter, store)
    if not value.shape:
        return _for_each_live(emitter, store, [pointer, value], mask, "program.write({})")
    axis = _line_axis(emitter, pointer)
    with _lines(emitter, pointer, mask, axis) as line:
        arguments = ["program", *line.access, line.function_of(value), *line.flags]
        emitter.code.call(f"tl::store<{value.shape[axis]}>", arguments)


def _atomic(emitter: Emitter, operation: Operation) -> None:
    *kind, order, _ = operation.keywords
    name = _ATOMICS.get(kind[0], kind[0]) if kind else operation.name.removeprefix("tt.atomic_")
    count = {"load": 1, "cas": 3, "poll": 3}.get(name, 2)
    _begin(emitter, operation)
    access = f"tl::atomic_{name}(program, tl::{order}, {{}})"
    _for_each_live(emitter, operation, operation.operands[:count], _optional(operation, count), access)


HANDLERS: dict[str, Handler] = {"tt.load": _load, "tt.store": _store}
HANDLERS |= {f"tt.atomic_{name}": _atomic for name in ("rmw", "cas", "load", "store", "poll")}
