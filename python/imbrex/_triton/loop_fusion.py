"""Decides which blocks are kept in memory, and in which loop each is written.

An element-wise operation has no loop of its own: the load, store, reduction or product that needs its elements
computes them. It is kept only if that would repeat costly work, and then the first loop that needs it writes it too.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from imbrex._triton.elementwise import LOWERINGS, cost
from imbrex._triton.expression import Expr, nodes
from imbrex._triton.ir import Block, Operation, Region, Value, is_float, is_pointer, walk
from imbrex._triton.views import VIEWS

_WORTH_KEEPING = 4  # A result that costs so many vector instructions is worth a store and a load.
_LONGEST_CHAIN = 96  # It bounds the operations in one expression, and so the recursion over it.
_WRITING = "tt.store", "tt.atomic", "tt.call"
_REPEATING = "tt.broadcast", "tt.join", "tt.cat", "tt.gather", "tt.call"


class Access(IntEnum):
    IN_PLACE = 0  # Each element is read once, at the loop's own index.
    REARRANGED = 1
    REPEATED = 2


class Read(NamedTuple):
    loop: Operation
    operand: int  # It tells the loops apart where an operation has one for each operand.
    access: Access


@dataclass
class Fusion:
    writers: dict[Value, Operation] = field(default_factory=dict)  # These write the element-wise results that are kept.
    overwrites: dict[Value, Value] = field(default_factory=dict)  # Each result replaces this loop variable.
    undisturbed: set[Value] = field(default_factory=set)  # These loads are last read before any write to memory.
    reads: defaultdict[Value, set[Read]] = field(default_factory=lambda: defaultdict(set))
    also_written: defaultdict[Operation, list[Value]] = field(default_factory=lambda: defaultdict(list))


def is_elementwise(operation: Operation) -> bool:
    return operation.name in LOWERINGS or operation.name in VIEWS or operation.name == "tt.map_elementwise"


class _Position(NamedTuple):
    number: int
    block: Block
    loops: int  # So many loops enclose it.


def _positions(region: Region, found: dict[Operation, _Position], loops: int = 0) -> dict[Operation, _Position]:
    for block in region:
        for operation in block.operations:
            found[operation] = _Position(len(found), block, loops)
            for inner in operation.regions:
                _positions(inner, found, loops + (operation.name in ("scf.for", "scf.while")))
    return found


def _access(operation: Operation) -> Access:
    """Says how an operation reads its operands. A reduction with no axis begins with a reshape, even of one line."""
    if operation.name == "tt.reshape" and operation.result.shape == operation.operands[0].shape:
        return Access.IN_PLACE
    if operation.name in _REPEATING:
        return Access.REPEATED
    return Access.REARRANGED if operation.name in VIEWS else Access.IN_PLACE


def _own_cost(operation: Operation) -> int:
    """Returns an operation's cost. Simple integer arithmetic counts as free, since pointer analysis has to see it."""
    if operation.name not in LOWERINGS:
        return _WORTH_KEEPING * (operation.name in ("tt.map_elementwise", "tt.join", "tt.cat", "tt.gather"))
    lowered = LOWERINGS[operation.name](operation, *(Expr("", operand.type) for operand in operation.operands))
    return sum(cost(part) for part in nodes([lowered]) if is_float(part.type) or cost(part) > 1)


def _costs(operations: list[Operation]) -> tuple[dict[Value, int], set[Value]]:
    """Returns what computing each block from memory costs, and the blocks that end a chain of the greatest length."""
    costs: defaultdict[Value, int] = defaultdict(int)
    lengths: defaultdict[Value, int] = defaultdict(int)
    too_long = set()
    for operation in filter(is_elementwise, operations):
        inherited = 0 if operation.name in _REPEATING else sum(costs[operand] for operand in operation.operands)
        length = 1 + max((lengths[operand] for operand in operation.operands), default=0)
        for result in (result for result in operation.results if result.shape):
            costs[result] = min(inherited + _own_cost(operation), _WORTH_KEEPING)
            lengths[result] = length % _LONGEST_CHAIN
            if length == _LONGEST_CHAIN:
                too_long.add(result)
    return costs, too_long


def _find_overwrites(loop: Operation, fusion: Fusion, positions: dict[Operation, _Position]) -> None:
    """Finds loop variables whose next value can go straight to their memory, as nothing reads the old one later."""
    body = loop.regions[0][0]
    for carried, value in zip(body.arguments[1:], body.operations[-1].operands, strict=True):
        writer = value.definition
        if writer is None or positions[writer].block is not body:
            continue
        if writer.name == "tt.dot" or fusion.writers.get(value) is writer:
            harmless = Read(writer, 2 if writer.name == "tt.dot" else 0, Access.IN_PLACE)
            others = fusion.reads[carried] - {harmless}
            if all(positions[read.loop].number < positions[writer].number for read in others):
                fusion.overwrites.setdefault(value, carried)


def _is_undisturbed(load: Operation, fusion: Fusion, block: Block) -> bool:
    readers = {read.loop for read in fusion.reads[load.result]}
    for later in block.operations[block.operations.index(load) + 1 :]:
        if not readers or any(each.name.startswith(_WRITING) for each in walk([Block([], [later])])):
            break
        readers.discard(later)
    return not readers


def fuse(function: Region, fusion: Fusion) -> None:
    """Adds the decisions for one function to `fusion`."""
    positions = _positions(function, {})
    costs, too_long = _costs(list(positions))

    def is_kept(value: Value, operation: Operation) -> bool:
        reads = fusion.reads[value]
        is_repeated = len({read[:2] for read in reads}) > 1 or any(
            read.access == Access.REPEATED or positions[read.loop].loops > positions[operation].loops for read in reads
        )
        is_costly = costs[value] >= _WORTH_KEEPING and operation.name not in VIEWS and not is_pointer(value.type)
        return bool(reads) and (value in too_long or (is_repeated and is_costly))

    def writer_of(value: Value, operation: Operation) -> Operation:
        first = min((read.loop for read in fusion.reads[value]), key=lambda loop: positions[loop].number)
        visits_all = first.name == "tt.reduce" or is_elementwise(first)
        is_in_place = all(read.access == Access.IN_PLACE for read in fusion.reads[value] if read.loop is first)
        is_beside = positions[first].block is positions[operation].block
        can_share = visits_all and is_in_place and is_beside and len(first.results) == len(operation.results) == 1
        return first if can_share and value not in too_long else operation

    for operation in reversed(positions):
        access = _access(operation)
        if not is_elementwise(operation) or not operation.result.shape:
            has_one_loop = operation.name in ("tt.reduce", "tt.scan")
            for number, operand in enumerate(operation.operands):
                fusion.reads[operand].add(Read(operation, 0 if has_one_loop else number, access))
            continue
        for value in operation.results:
            reads = fusion.reads[value]
            if is_kept(value, operation):
                writer = fusion.writers[value] = writer_of(value, operation)
                reads = {Read(writer, 0, Access.IN_PLACE)}
                if writer is not operation:
                    fusion.also_written[writer].append(value)
            for operand in operation.operands:
                fusion.reads[operand] |= {read._replace(access=max(read.access, access)) for read in reads}
    for operation in positions:
        if operation.name == "scf.for":
            _find_overwrites(operation, fusion, positions)
        if operation.name == "tt.load" and _is_undisturbed(operation, fusion, positions[operation].block):
            fusion.undisturbed.add(operation.result)
