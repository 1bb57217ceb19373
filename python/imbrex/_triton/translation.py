"""Keeps the state of one kernel's translation: what stands for each value, and the loops over a block's elements."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from imbrex._triton.code import Code
from imbrex._triton.elementwise import LOWERINGS, cost
from imbrex._triton.expression import ZERO, Expr, Index, any_index, call, compare, nodes, variable
from imbrex._triton.ir import Block, Operation, Place, Region, Shape, Value, unsupported
from imbrex._triton.loop_fusion import Fusion, fuse
from imbrex._triton.scratch import Buffer
from imbrex._triton.targets import Target
from imbrex._triton.views import VIEWS

Handler = Callable[["Emitter", Operation], None]
INDEPENDENT = "IMBREX_INDEPENDENT"  # It stands before a loop whose iterations may share a vector.
_NAMES = {"tt.elementwise_inline_asm": "inline assembly (tl.inline_asm_elementwise)"}


@dataclass(frozen=True)
class Stored:
    """Says where a block is in memory. Axis i of the buffer is axis order[i] of the block."""

    buffer: Buffer
    order: tuple[int, ...]

    def __getitem__(self, index: Index) -> Expr:
        return Expr(self.buffer, self.buffer.type, tuple(index[axis] for axis in self.order))


Binding = Expr | Stored | Value  # A value is a scalar, a block in memory, or the argument of a call.


class Emitter:
    def __init__(self, functions: dict[str, Region], handlers: Mapping[str, Handler], target: Target) -> None:
        self.functions, self.target, self.code = functions, target, Code()
        self._handlers = handlers
        self.fusion = Fusion()
        for function in functions.values():
            fuse(function, self.fusion)
        self._bindings: dict[Value, Binding] = {}
        self._elements: dict[tuple[Value, Index], Expr] = {}
        self._place: Place | None = None
        self._being_written: dict[Value, Stored] = {}
        self.mapped_functions: dict[Operation, str] = {}  # Each tl.map_elementwise has a lambda of this name.
        self.origins: dict[Value, set[int]] = {}  # Each pointer may come from the arguments with these numbers.
        self.prefetches = itertools.count()  # It numbers the loads and stores that prefetch.

        self.iterations = 1  # The open loops over elements run so many times.
        self.elements = 0  # All the loops visit so many, which says whether a program is worth a thread.
        self._arithmetic = self._accesses = 0  # They count from the last charge to a cycle model.

    def bind(self, value: Value, binding: Binding) -> None:
        self._bindings[value] = binding
        self._elements.clear()

    def unbind(self, value: Value) -> None:
        """Forgets a value, since a function is written anew for each call of it."""
        if self._bindings.pop(value, None) is not None:
            self._elements.clear()

    def binding(self, value: Value) -> Binding:
        return self._bindings[value]

    def element(self, value: Value, index: Index = ()) -> Expr:
        """Returns the expression for one element, in terms of the blocks that are in memory."""
        if (value, index) not in self._elements:
            match self._bindings.get(value):
                case Expr() as scalar:
                    found = scalar
                case Stored() as stored:
                    found = compare("!=", stored[index], ZERO) if value.type == "bool" else stored[index]
                case Value() as other:
                    found = self.element(other, index)
                case _:
                    found = self.compute(value, index)
            self._elements[value, index] = found
        return self._elements[value, index]

    def compute(self, value: Value, index: Index) -> Expr:
        operation = value.definition
        assert operation is not None
        if operation.name in VIEWS:
            return VIEWS[operation.name](operation, value, index, self.element)
        args = [self.element(operand, index) for operand in operation.operands]
        if operation.name in LOWERINGS:
            found = LOWERINGS[operation.name](operation, *args)
            return replace(found, name=value.name) if value.is_variable and found.args and found not in args else found
        found = call(self.mapped_functions[operation], value.type, *args)
        number = operation.results.index(value)
        return call(f"std::get<{number}>", value.type, found) if len(operation.results) > 1 else found

    def texts(self, *roots: Expr) -> list[str]:
        for part in nodes(roots):
            if part.variables:
                self._arithmetic += self.iterations * cost(part)
                self._accesses += self.iterations * isinstance(part.op, Buffer)
        return self.code.texts(*roots)

    def scalar(self, value: Value) -> str:
        return self.code.text(self.element(value))

    def allocate(self, value: Value, order: Sequence[int] | None = None) -> Stored:
        """Returns memory for a block. It is not bound yet, since filling it may need the block's expression."""
        if carried := self.fusion.overwrites.get(value):
            return self.stored(carried)
        order = tuple(range(len(value.shape)) if order is None else order)
        return Stored(self.code.buffer(value.name, value.type, tuple(value.shape[axis] for axis in order)), order)

    def declare(self, value: Value, initial: str | None = None) -> None:
        """Declares a variable, or a block, that is assigned later."""
        if value.shape:
            return self.bind(value, self.allocate(value))
        self.bind(value, Expr(name := self.code.name(value.name), value.type))
        self.code.line(f"{value.type} {name} = {initial or '{}'};")

    def place(self, value: Value, index: Index) -> Expr:
        """Returns the place to which an element of a declared value is assigned."""
        return self.stored(value)[index] if value.shape else self.element(value)

    def stored(self, value: Value) -> Stored:
        binding = self._bindings[value]
        assert isinstance(binding, Stored)
        return binding

    def is_in(self, value: Value, stored: Stored) -> bool:
        """Says whether each of the value's elements is read from the same index of `stored`."""
        element = self.element(value, index := any_index(value.shape))
        # A flag is stored as a byte.
        if element.op == "!=" and element.args[0].type == "bool" and element.args[1] is ZERO:
            element = element.args[0]
        has_its_shape = stored.buffer.shape == tuple(value.shape[axis] for axis in stored.order)
        return has_its_shape and element.op is stored.buffer and element.args == stored[index].args

    @contextmanager
    def loops(self, shape: Shape, starts: Mapping[int, int] = {}, is_parallel: bool = True) -> Iterator[Index]:
        """Opens loops over every index of `shape`, each axis from its start."""
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        names = dict(zip(axes, self.code.free_names("ij" if len(axes) == 2 else "i" * len(axes)), strict=True))
        with ExitStack() as stack:
            for axis, name in names.items():
                if is_parallel and axis == axes[-1]:
                    self.code.line(INDEPENDENT)
                header = f"for (int {name} = {starts.get(axis, 0)}; {name} < {shape[axis]}; ++{name})"
                stack.enter_context(self.code.scope(header, names=[name]))
            stack.enter_context(self.repeating(math.prod(shape)))
            yield tuple(variable(names[axis]) if axis in names else ZERO for axis in range(len(shape)))
        if self.target.is_modelled and self._arithmetic + self._accesses > 0:
            self.code.line(f"program.charge({self._arithmetic}, {self._accesses});")
            self._arithmetic = self._accesses = 0

    @contextmanager
    def repeating(self, count: int) -> Iterator[None]:
        outer, self.iterations = self.iterations, self.iterations * count
        self.elements += self.iterations
        yield
        self.iterations = outer

    def assign(self, pairs: Sequence[tuple[Expr, Expr]]) -> None:
        """Writes an assignment for each pair of a place and its value."""
        texts = self.texts(*(value for _, value in pairs))
        for (place, _), text in zip(pairs, texts, strict=True):
            self.code.line(f"{self.texts(place)[0]} = {text};")

    def fill(self, stored: Stored, value: Value, writer: Operation | None = None) -> None:
        """Writes the loops that store a value, in the order of the buffer's memory."""
        with self.loops(stored.buffer.shape) as own:
            index = tuple(own[stored.order.index(axis)] for axis in range(len(own)))
            others = self.also_written(writer, index) if writer else []
            self.assign([*others, (stored[index], self.element(value, index))])

    @contextmanager
    def writing(self, writer: Operation) -> Iterator[None]:
        """Encloses the loop of an operation that also writes other blocks, which are in memory once it ends."""
        values = self.fusion.also_written[writer]
        self._being_written = {value: self.allocate(value) for value in values}
        yield
        for value in values:
            self.bind(value, self._being_written[value])

    def also_written(self, writer: Operation, index: Index) -> list[tuple[Expr, Expr]]:
        values = self.fusion.also_written[writer]
        return [(self._being_written[value][index], self.element(value, index)) for value in values]

    def function_of(self, along: Expr, count: int, hint: str, body: Callable[[], str]) -> str:
        """Writes a lambda of one loop variable. `body` writes its statements, and gives what it returns."""
        name = self.code.name(hint)
        opening = f"const auto {name} = [&](int {along.op})"
        with self.code.scope(opening, "};", [str(along.op)]), self.repeating(count):
            self.code.line(f"return {body()};")
        return self.code.inline_last() or name

    def quote(self, operation: Operation) -> None:
        if operation.place and operation.place != self._place:
            self._place = operation.place
            self.code.comment(f"{operation.place.line}: {operation.place.source}")

    def operation(self, operation: Operation) -> None:
        if operation.name not in self._handlers:
            raise unsupported(_NAMES.get(operation.name, f"the operation {operation.name}"), operation.place)
        for result in operation.results:
            self.unbind(result)
        self._handlers[operation.name](self, operation)

    def statements(self, block: Block) -> Operation:
        """Writes a basic block's operations except its terminator, which it returns."""
        for operation in block.operations[:-1]:
            self.operation(operation)
        return block.operations[-1]
