"""Writes a kernel as a C++ module."""

from pathlib import Path
from typing import NamedTuple

from imbrex._triton import emit_compute, emit_control, emit_dots, emit_memory, pointers
from imbrex._triton.code import string_literal
from imbrex._triton.expression import Expr, convert
from imbrex._triton.ir import Operation, Region, bytes_of, is_float, is_pointer, walk
from imbrex._triton.targets import Target
from imbrex._triton.translation import Emitter, Handler

_USUAL_ITERATIONS = 16  # A loop is taken to run so many times, to guess a program's work.


class Module(NamedTuple):
    source: str
    parameters: list[tuple[str, str]]  # Each has a name and a type.
    scratch_bytes: int


def _assert(emitter: Emitter, operation: Operation) -> None:
    (condition,), message = operation.operands, f"{operation.place}: assertion failed: {operation.strings[0]}"
    emitter.quote(operation)
    with emitter.loops(condition.shape, is_parallel=False) as index:
        (holds,) = emitter.texts(emitter.element(condition, index))
        emitter.code.line(f"if (!({holds})) program.fail({string_literal(message)});")


def _print(emitter: Emitter, operation: Operation) -> None:
    prefix, values = operation.strings[0], operation.operands
    emitter.quote(operation)
    if not values:
        emitter.code.line(f"tl::print(program, {string_literal(prefix)});")
    for number, (value, is_signed) in enumerate(zip(values, operation.integers("isSigned"), strict=False)):
        label = string_literal(prefix + f"(operand {number}) " * (len(values) > 1))
        with emitter.loops(value.shape, is_parallel=False) as index:
            element = emitter.element(value, index)
            if not (is_signed or is_float(value.type) or is_pointer(value.type)):
                element = convert(element, f"u{8 * bytes_of(value.type)}")
            text, *coordinates = emitter.texts(element, *index)
            where = ", ".join(f"{{{at}, {size}}}" for at, size in zip(coordinates, value.shape, strict=True))
            emitter.code.line(f"tl::print(program, {label}, {{{where}}}, {text}, {operation.attribute('hex')});")


# A program is one thread, so it needs no barrier. The others are hints.
_IGNORED = (
    "gpu.barrier",
    "ttg.barrier",
    "llvm.intr.assume",
    "tt.grid_dependency_wait",
    "tt.grid_dependency_launch_dependents",
)
_HANDLERS: dict[str, Handler] = {"tt.assert": _assert, "tt.print": _print} | dict.fromkeys(_IGNORED, lambda *_: None)
_HANDLERS |= emit_compute.HANDLERS | emit_control.HANDLERS | emit_dots.HANDLERS | emit_memory.HANDLERS


def _may_wait(operation: Operation) -> bool:
    """Says whether an operation may poll memory until another program writes it."""
    inner = (each for region in operation.regions for each in walk(region))
    polls = any("atomic" in each.name or each.attribute("isVolatile") == "true" for each in inner)
    return operation.name == "tt.atomic_poll" or (operation.name == "scf.while" and polls)


def emit(functions: dict[str, Region], kernel: str, target: Target) -> Module:
    emitter, body = Emitter(functions, _HANDLERS, target), functions[kernel]
    emitter.origins = pointers.origins(functions, kernel)
    code, arguments = emitter.code, body[0].arguments
    operations = [operation for function in functions.values() for operation in walk(function)]
    kinds = {operation.name for operation in operations}

    place = body[0].operations[-1].place
    code.comment(f"{kernel}, from {Path(place.file).name if place else 'Triton IR'}. Comments quote its lines.")
    code.line(f'#include "{target.header}"')
    for header, kind in ("debug", "tt.print"), ("libdevice", "tt.extern_elementwise"):
        if kind in kinds:
            code.line(f'#include "jit/triton/{header}.h"')
    code.line("")
    code.line("using namespace imbrex::triton::types;")
    code.line("")
    names = code.free_names([argument.name or "argument" for argument in arguments])
    for argument, name in zip(arguments, names, strict=True):
        emitter.bind(argument, Expr(name, argument.type))
    parameters = "".join(f", {argument.type} {name}" for argument, name in zip(arguments, names, strict=True))
    with code.scope(f"static void kernel(tl::Program& program{parameters})", names=names):
        emit_control.write_procedure(emitter, body, [])

    scratch_bytes = code.scratch.allocate()
    elements = emitter.elements * (_USUAL_ITERATIONS if kinds & {"scf.for", "scf.while"} else 1)
    needs = f".name = {string_literal(kernel)}, .scratch_bytes = {scratch_bytes}, .elements = {elements}"
    needs += ", .may_wait = true" * any(map(_may_wait, operations))
    code.line("")
    with code.scope("void imbrex_triton(const imbrex::Context& context, const tl::Launch& launch)"):
        if target.checks_accesses:
            needs += ", .parameters = {" + ", ".join(string_literal(argument.name) for argument in arguments) + "}"
        code.line(f"tl::run<kernel>(context, launch, {{{needs}}});")
    return Module(str(code), [(argument.name, argument.type) for argument in arguments], scratch_bytes)
