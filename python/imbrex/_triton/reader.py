"""Reads an MLIR module. Its structure and types come from Triton's bindings, and the rest from its text."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import triton

from imbrex._triton.ir import Block, Operation, Place, Region, Value, unsupported

_TYPES = {name: name for name in ("i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64")} | {"i1": "bool"}
_TYPES |= {name: name.lower() for name in ("f8E4M3FN", "f8E5M2", "f8E4M3FNUZ", "f8E5M2FNUZ")}
_FRAME = re.compile(r'(?:"([^"]*)"\()?("[^"]*"):(\d+):\d+')  # It finds a variable's name, if any, a file and a line.
_LIBRARY = str(Path(triton.__file__).parent / "language"), str(Path(__file__).parent)


def _element_type(text: str) -> str:
    if pointee := re.fullmatch(r"!tt\.ptr<(.*?)(, [^<>]*)?>", text):
        return _element_type(pointee[1]) + "*"
    if text not in _TYPES:
        raise unsupported(f"values of the type {text}", None)
    return _TYPES[text]


def _origin(location: str) -> tuple[str, Place | None]:
    """Returns the variable and the line of the innermost frame outside Triton's library and ours."""
    for name, quoted, line in _FRAME.findall(location):
        (file,) = Operation("", [], [], text=quoted).strings
        if not file.startswith(_LIBRARY):
            return name, Place(file, int(line))
    return "", None


def _statements(text: str) -> Iterator[tuple[str, Place | None]]:
    """Returns each operation's text after its name, and its place, which follows its regions if it has any."""
    aliases: dict[str, str] = {}
    definitions = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", text, re.MULTILINE))

    def expanded(location: str) -> str:
        return re.sub(r'"[^"]*"|#loc\d*', lambda found: alias(found[0]), location)

    def alias(name: str) -> str:
        if name in definitions and name not in aliases:
            aliases[name] = expanded(definitions[name])
        return aliases.get(name, name)

    statements: list[list[str]] = []
    last_at_depth: dict[int, list[str]] = {}
    for indent, line in re.findall(r"^( +)([^^ ].*)$", text, re.MULTILINE):
        line, location = re.findall(r"^(.*?)(?: loc\((#loc\d*)\))?$", line)[0]
        if not line.startswith("}"):
            statements.append([re.sub(r'^(%[^="]*= )?\S+?(?=[ (]|$) ?', "", line, count=1), ""])
            last_at_depth[len(indent)] = statements[-1]
        last_at_depth[len(indent)][1] = location
    return ((line, _origin(alias(location))[1]) for line, location in statements)


def _add_text(region: Region, parent: str, statements: Iterator[tuple[str, Place | None]]) -> None:
    for operation in (operation for block in region for operation in block.operations):
        is_printed = operation.name != "scf.yield" or operation.operands or parent == "scf.while"
        if is_printed:
            operation.text, operation.place = next(statements)
        for inner in operation.regions:
            _add_text(inner, operation.name, statements)


def read(module: Any) -> dict[str, Region]:
    """Returns the body of each function, by its name."""
    values: dict[int, Value] = {}
    blocks: dict[int, Block] = {}
    regions: defaultdict[int, Region] = defaultdict(list)
    functions: dict[str, Region] = {}
    top: Region = []

    def value_of(handle: Any) -> Value:
        if handle.id() not in values:
            sizes, element = re.findall(r"^(?:tensor<((?:\d+x)*)(?=.*>$))?(.*)", str(handle.get_type()))[0]
            shape = tuple(int(size) for size in sizes.split("x")[:-1])
            type = _element_type(element[:-1] if shape else element)
            values[handle.id()] = Value(type, shape, _origin(str(handle.get_loc()))[0])
        return values[handle.id()]

    def visit(handle: Any) -> None:
        inner = [regions[handle.get_region(i).id()] for i in range(handle.get_num_regions())]
        if handle.get_name() == "builtin.module":
            return top.extend(inner[0])
        if handle.get_name() == "tt.func":
            functions[handle.get_str_attr("sym_name")] = inner[0]
        block = handle.get_block()
        if block.id() not in blocks:
            blocks[block.id()] = Block([value_of(block.arg(i)) for i in range(block.get_num_arguments())], [])
            regions[block.get_parent().id()].append(blocks[block.id()])
        operands = [value_of(handle.get_operand(i)) for i in range(handle.get_num_operands())]
        results = [value_of(handle.get_result(i)) for i in range(handle.get_num_results())]
        operation = Operation(handle.get_name(), operands, results, regions=inner)
        if operation.name == "tt.call":
            callees[operation] = handle.get_flat_symbol_ref_attr("callee")
        blocks[block.id()].operations.append(operation)

    callees: dict[Operation, str] = {}
    module.walk(visit)
    _add_text(top, "", _statements(module.str()))
    for call, callee in callees.items():
        call.text = callee
    return functions
