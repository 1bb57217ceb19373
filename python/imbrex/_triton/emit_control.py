"""Writes loops, branches and calls."""

from collections.abc import Callable, Sequence

from imbrex._triton.expression import Expr, any_index, nodes
from imbrex._triton.ir import Block, Operation, Region, Value, walk
from imbrex._triton.scratch import Buffer
from imbrex._triton.translation import Emitter, Handler


def _assign_blocks(emitter: Emitter, pairs: list[tuple[Value, Value]]) -> None:
    """Assigns blocks as if all at once. A value that reads an overwritten block goes through a copy."""
    overwritten: set[Buffer] = set()
    assignments = []
    for target, value in pairs:
        stored = emitter.stored(target)
        if emitter.is_in(value, stored):
            continue
        index = any_index(value.shape)
        reads = [part for part in nodes([emitter.element(value, index)]) if isinstance(part.op, Buffer)]
        if any(read.op in overwritten or (read.op is stored.buffer and read.args != index) for read in reads):
            copy = Value(value.type, value.shape, "next")
            emitter.declare(copy)
            emitter.fill(emitter.stored(copy), value)
            value = copy
        overwritten.add(stored.buffer)
        assignments.append((stored, value))
    for stored, value in assignments:
        emitter.fill(stored, value)


def _assign(emitter: Emitter, targets: Sequence[Value], values: Sequence[Value]) -> None:
    pairs = list(zip(targets, values, strict=True))
    _assign_blocks(emitter, [(target, value) for target, value in pairs if target.shape])
    scalars = [(emitter.element(target), emitter.element(value)) for target, value in pairs if not target.shape]
    scalars = [(place, value) for place, value in scalars if place is not value]
    for number, (place, value) in enumerate(scalars):
        if any(earlier in nodes([value]) for earlier, _ in scalars[:number]):
            scalars[number] = place, emitter.code.constant(f"next_{place.op}", value.type, emitter.code.text(value))
    emitter.assign(scalars)


def _initialise(emitter: Emitter, variables: Sequence[Value], values: Sequence[Value]) -> None:
    for target, value in zip(variables, values, strict=True):
        emitter.declare(target, None if target.shape else emitter.scalar(value))
        if target.shape:
            emitter.fill(emitter.stored(target), value)


def _share(emitter: Emitter, aliases: Sequence[Value], variables: Sequence[Value]) -> None:
    for alias, original in zip(aliases, variables, strict=True):
        emitter.bind(alias, emitter.binding(original))


def _for(emitter: Emitter, loop: Operation) -> None:
    body, code = loop.regions[0][0], emitter.code
    counter, *carried = body.arguments
    emitter.quote(loop)
    _initialise(emitter, carried, loop.operands[3:])
    first, end, step = code.texts(*map(emitter.element, loop.operands[:3]))
    (name,) = code.free_names([counter.name or "step"])
    type = f"u{counter.type[1:]}" if "unsigned" in loop.keywords else counter.type
    test = f"{name} < {end}" if type == counter.type and " " not in end else f"{type}({name}) < {type}({end})"
    emitter.bind(counter, Expr(name, counter.type))
    with (
        code.scratch.loop(),
        code.scope(f"for ({counter.type} {name} = {first}; {test}; {name} += {step})", names=[name]),
    ):
        _assign(emitter, carried, emitter.statements(body).operands)
    _share(emitter, loop.results, carried)


def _while(emitter: Emitter, loop: Operation) -> None:
    (before,), (after,) = loop.regions
    emitter.quote(loop)
    _initialise(emitter, before.arguments, loop.operands)
    for result in loop.results:
        emitter.declare(result)
    with emitter.code.scratch.loop(), emitter.code.scope("while (true)"):
        condition, *passed = emitter.statements(before).operands
        _assign(emitter, loop.results, passed)
        emitter.code.line(f"if (!({emitter.scalar(condition)})) break;")
        _share(emitter, after.arguments, loop.results)
        _assign(emitter, before.arguments, emitter.statements(after).operands)


def _if(emitter: Emitter, branch: Operation) -> None:
    emitter.quote(branch)
    for result in branch.results:
        emitter.declare(result)
    for opening, region in zip([f"if ({emitter.scalar(branch.operands[0])})", "else"], branch.regions, strict=True):
        if region:
            with emitter.code.scope(opening):
                _assign(emitter, branch.results, emitter.statements(region[0]).operands)


class _Branches:
    """Writes a function with early returns, whose basic blocks form a graph with no cycle.

    A block that one branch reaches stands inside it. One that several reach has a label, after its dominator.
    """

    def __init__(self, emitter: Emitter, region: Region, give_back: Callable[[Sequence[Value]], None]) -> None:
        self._emitter, self._region, self._give_back = emitter, region, give_back
        self._labels: dict[Block, str] = {}
        self._order: list[Block] = []
        self._sort(region[0])
        self._joins: dict[Block, list[Block]] = {block: [] for block in region}
        dominators = {region[0]: [region[0]]}
        for block in self._order[1:]:
            sources = [source for source in self._order for target in self._targets(source) if target is block]
            common = [each for each in dominators[sources[0]] if all(each in dominators[other] for other in sources)]
            dominators[block] = [*common, block]
            if len(sources) > 1:
                self._joins[common[-1]].append(block)

    def _targets(self, block: Block) -> list[Block]:
        return [self._region[number] for number in block.operations[-1].successors]

    def _sort(self, block: Block) -> None:
        if block not in self._order:
            for target in self._targets(block):
                self._sort(target)
            self._order.insert(0, block)

    def _jump(self, target: Block, values: list[Value]) -> None:
        if target in self._labels:
            _assign(self._emitter, target.arguments, values)
            self._emitter.code.line(f"goto {self._labels[target]};")
        else:
            _initialise(self._emitter, target.arguments, values)
            self.write(target)

    def write(self, block: Block) -> None:
        emitter, code, targets = self._emitter, self._emitter.code, self._targets(block)
        end = emitter.statements(block)
        for join in self._joins[block]:
            self._labels[join] = code.label()
            for argument in join.arguments:
                emitter.declare(argument)
        if not targets:
            self._give_back(end.operands)
        elif len(targets) == 1:
            self._jump(targets[0], end.operands)
        else:
            emitter.quote(end)
            split = 1 + len(targets[0].arguments)
            with code.scope(f"if ({emitter.scalar(end.operands[0])})"):
                self._jump(targets[0], end.operands[1:split])
            with code.scope("else"):
                self._jump(targets[1], end.operands[split:])
        for join in self._joins[block]:
            with code.scope(f"{self._labels[join]}:"):
                self.write(join)


def write_procedure(emitter: Emitter, region: Region, results: Sequence[Value]) -> None:
    """Writes the body of a function that returns nothing, and assigns its results instead."""

    def give_back(values: Sequence[Value]) -> None:
        _assign(emitter, results, values)
        if len(region) > 1:
            emitter.code.line("return;")

    _Branches(emitter, region, give_back).write(region[0])


def as_tuple(values: Sequence[Value], texts: Sequence[str]) -> str:
    types = ", ".join(value.type for value in values)
    return f"std::tuple<{types}>({', '.join(texts)})" if len(values) > 1 else texts[0]


def write_lambda(emitter: Emitter, region: Region, hint: str) -> str:
    """Writes a function of scalars, such as a reduction's, and returns its name."""
    code, arguments = emitter.code, region[0].arguments
    name, names = code.name(hint), code.free_names(["ab"[2 * i // len(arguments)] for i in range(len(arguments))])
    for argument, own in zip(arguments, names, strict=True):
        emitter.bind(argument, Expr(own, argument.type))
    for value in (value for operation in walk(region) for value in operation.results):
        value.name, value.is_variable = "", False  # Most of them have the name of the caller's variable.
    ends = [block.operations[-1] for block in region if not block.operations[-1].successors]
    types = ", ".join(value.type for value in ends[0].operands)

    def give_back(values: Sequence[Value]) -> None:
        texts = code.texts(*map(emitter.element, values))
        code.line(f"return {as_tuple(values, texts)};")

    parameters = ", ".join(f"{argument.type} {own}" for argument, own in zip(arguments, names, strict=True))
    returned = f"std::tuple<{types}>" if len(ends[0].operands) > 1 else types
    with code.scope(f"const auto {name} = [&]({parameters}) -> {returned}", "};", names):
        _Branches(emitter, region, give_back).write(region[0])
    return name


def _call(emitter: Emitter, call: Operation) -> None:
    """Writes a call that Triton could not inline as a lambda, so that a `return` leaves only the callee."""
    function = emitter.functions[call.text]
    emitter.quote(call)
    for result in call.results:
        emitter.declare(result)
    for argument, operand in zip(function[0].arguments, call.operands, strict=True):
        emitter.bind(argument, operand)
    with emitter.code.scope("[&]", "}();"):
        write_procedure(emitter, function, call.results)


HANDLERS: dict[str, Handler] = {"scf.for": _for, "scf.while": _while, "scf.if": _if, "tt.call": _call}
