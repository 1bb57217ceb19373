"""Writes loads, stores and atomics. A block is moved a line at a time, along the axis on which it is contiguous."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from imbrex._triton import pointers
from imbrex._triton.code import string_literal
from imbrex._triton.expression import ONE, ZERO, Expr, Index, any_index, replaced, variable, zero
from imbrex._triton.ir import Operation, Value, bytes_of, is_pointer, unsupported
from imbrex._triton.rewrite_dots import NARROW
from imbrex._triton.translation import Emitter, Handler

_LINE = 64  # A cache line and the longest vector have so many bytes.
_MOST_LINES = 1024  # The addresses of so many may lie on the stack.
_ATOMICS = {"fadd": "add", "exch": "exchange"}


def _begin(emitter: Emitter, operation: Operation) -> None:
    pointer, target = operation.operands[0], emitter.target
    emitter.quote(operation)
    if target.checks_accesses:
        origins = emitter.origins.get(pointer, {pointers.UNKNOWN})
        numbers = [] if pointers.UNKNOWN in origins else sorted(origins)
        place = string_literal(str(operation.place))
        emitter.code.line(f"program.locate({place}, {{{', '.join(map(str, numbers))}}});")
    if "atomic" in operation.name and not target.has_atomics:
        raise unsupported(f"atomics on {target.name}", operation.place)
    if bytes_of(pointer.type[:-1]) < target.smallest_element:
        reason = f"which moves no less than {target.smallest_element} bytes"
        raise unsupported(f"a load or store of {pointer.type[:-1]} on {target.name}, {reason}", operation.place)


def _adjacent_axes(emitter: Emitter, pointer: Value) -> list[int]:
    """Returns the axes on which elements are adjacent, then those on which they may be, as with `columns % n`."""
    index = any_index(pointer.shape)
    axes = [axis for axis in reversed(range(len(index))) if index[axis] is not ZERO]
    strides = {axis: pointers.stride(emitter.element(pointer, index), index[axis]) for axis in axes}
    proved = [axis for axis, stride in strides.items() if stride and stride.integer == 1]
    return proved + [axis for axis, stride in strides.items() if not stride]


def _line_axis(emitter: Emitter, pointer: Value) -> int:
    last = max((axis for axis, size in enumerate(pointer.shape) if size > 1), default=len(pointer.shape) - 1)
    return [*_adjacent_axes(emitter, pointer), last][0]


def _prefetch_next(emitter: Emitter, pointer: Value, axis: int) -> None:
    """Tells the CPU where an access's lines lie, so that it can prefetch those of its next run."""
    is_long = pointer.shape[axis] * bytes_of(pointer.type[:-1]) >= _LINE
    if not (emitter.target.has_caches and is_long and axis in _adjacent_axes(emitter, pointer)):
        return
    origin, lines = (ZERO,) * len(pointer.shape), 1
    addresses = [emitter.element(pointer, origin)]
    if outer := [each for each, size in enumerate(pointer.shape) if each != axis and size > 1]:
        lines = pointer.shape[outer[-1]]
        addresses.append(emitter.element(pointer, replaced(origin, outer[-1], ONE)))
    function = f"program.prefetch_next<{next(emitter.prefetches)}, {lines}, {pointer.shape[axis]}>"
    emitter.code.call(function, emitter.code.texts(*addresses))


def _test_for_a_run(emitter: Emitter, pointer: Value, axis: int) -> list[str]:
    """Tests once whether lines that share their offsets are contiguous. Returns the name of that flag, if any."""
    length, along = pointer.shape[axis], variable(emitter.code.free_names("j")[0])
    address = emitter.element(pointer, replaced(any_index(pointer.shape), axis, along))
    if length in (1, pointer.size) or pointers.stride(address, along):
        return []
    terms = pointers.varying_terms(pointers.base_and_offset(address, along)[1], along)
    if len(terms) != 1 or terms[0].variables != along.variables or is_pointer(terms[0].type):
        return []
    offset = emitter.function_of(along, length, "offset", lambda: emitter.texts(terms[0])[0])
    return [str(emitter.code.constant("is_a_run", "bool", f"tl::counts_up<{length}>({offset})").op)]


class _Line(NamedTuple):
    outer: Index  # It is zero on the line's own axis.
    access: list[str]  # It has the address and the live range.
    flags: list[str]  # It has the rest of the mask, if there is any.
    function_of: Callable[[Value], str]


@contextmanager
def _lines(emitter: Emitter, pointer: Value, mask: Value | None, axis: int) -> Iterator[_Line]:
    length = pointer.shape[axis]
    _prefetch_next(emitter, pointer, axis)
    is_a_run = _test_for_a_run(emitter, pointer, axis)
    with emitter.loops(replaced(pointer.shape, axis, 1), is_parallel=False) as outer:
        along = variable(emitter.code.free_names("j")[0])
        index = replaced(outer, axis, along if length > 1 else ZERO)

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
            access = f"tl::indexed({', '.join([start, function('offset', offset), *is_a_run])})"
        live = "".join(f".{method}({bound})" for (method, _), bound in zip(limits, bounds, strict=True))
        yield _Line(
            outer,
            [access, f"tl::Range{{0, {length}}}{live}"],
            [function("is_live", flags)] if flags else [],
            lambda value: function("value", emitter.element(value, index)),
        )


def _for_each_live(emitter: Emitter, operation: Operation, count: int, access: str) -> None:
    """Writes an access to one element after another. `access` is a call with a gap for the first `count` operands.

    The mask may follow those, and then what a masked element gives, which is otherwise zero.
    """
    is_needed = bool(operation.results and emitter.fusion.reads[operation.result])
    if is_needed:
        emitter.declare(operation.result)
    with emitter.loops(operation.operands[0].shape, is_parallel=False) as index:
        texts = emitter.texts(*(emitter.element(operand, index) for operand in operation.operands))
        text, (mask, *other) = access.format(", ".join(texts[:count])), texts[count:] or ["true"]
        if not is_needed:
            return emitter.code.line(f"{text};" if mask == "true" else f"if ({mask}) {text};")
        place, nothing = emitter.texts(emitter.place(operation.result, index), zero(operation.result.type))
        emitter.code.line(f"{place} = {text if mask == 'true' else f'{mask} ? {text} : {[*other, nothing][0]}'};")


def _optional(operation: Operation, number: int) -> Value | None:
    return operation.operands[number] if number < len(operation.operands) else None


def _may_stay(emitter: Emitter, block: Value, axis: int) -> bool:
    """Says whether a loaded block may be read where it lies: a single line, or a narrow factor that is only packed.

    Packing reads whole vectors, which must not pass the end of a tensor.
    """
    if not (emitter.target.has_caches and block in emitter.fusion.undisturbed):
        return False
    is_packed = block.type in NARROW and all(read.loop.name == "imbrex.pack" for read in emitter.fusion.reads[block])
    has_whole_vectors = block.shape[axis] * bytes_of(block.type) % _LINE == 0
    return len(block.shape) == 1 or (
        len(block.shape) == 2 and is_packed and has_whole_vectors and 1 < block.shape[1 - axis] <= _MOST_LINES
    )


def _load(emitter: Emitter, load: Operation) -> None:
    pointer, mask, other, result = load.operands[0], _optional(load, 1), _optional(load, 2), load.result
    _begin(emitter, load)
    is_volatile = load.attribute("isVolatile") == "true" and emitter.target.has_atomics
    if is_volatile or not result.shape:
        access = "tl::atomic_load(program, tl::acquire, {})" if is_volatile else "program.read({})"
        return _for_each_live(emitter, load, 1, access)
    axis = _line_axis(emitter, pointer)
    others = [each for each in range(len(result.shape)) if each != axis]
    may_stay = _may_stay(emitter, result, axis)
    stored = emitter.allocate(replace(result, name=f"{result.name}_copy") if may_stay else result, [*others, axis])
    filler = emitter.scalar(other) if other else emitter.code.text(zero(result.type))
    if may_stay:
        stored.buffer.pointer = emitter.code.name(result.name)
    if may_stay and others:
        emitter.code.line(f"const {result.type}* {stored.buffer.pointer}[{stored.buffer.shape[0]}];")
    with _lines(emitter, pointer, mask, axis) as line, emitter.repeating(result.shape[axis]):
        to = emitter.code.part(stored.buffer, replaced(line.outer, axis))
        function = f"tl::load<{result.shape[axis]}>"
        if may_stay:
            place = to.replace(stored.buffer.name, stored.buffer.pointer, 1)
            function = f"{'' if others else 'const auto* '}{place} = tl::view<{result.shape[axis]}>"
        emitter.code.call(function, ["program", to, *line.access, filler, *line.flags])
    emitter.bind(result, stored)


def _store(emitter: Emitter, store: Operation) -> None:
    (pointer, value), mask = store.operands[:2], _optional(store, 2)
    _begin(emitter, store)
    if not value.shape:
        return _for_each_live(emitter, store, 2, "program.write({})")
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
    _for_each_live(emitter, operation, count, access)


HANDLERS: dict[str, Handler] = {"tt.load": _load, "tt.store": _store}
HANDLERS |= {f"tt.atomic_{name}": _atomic for name in ("rmw", "cas", "load", "store", "poll")}
