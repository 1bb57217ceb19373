"""Follows marks through a block's graph before it runs.

The rules are given stand-ins on the meta device, with the shapes, strides and shared storages that the real tensors
will have. Only when a rule asks for a mask's values are those computed, from the block's real inputs.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from imbrex._graph.lowering import is_checkpoint
from imbrex._graph.rules import replacements
from imbrex._graph.rules.nodes import example, function_of, is_tensor, is_tuple, name_of, storage_key, written_storages
from imbrex._graph.rules.rewrite import may_draw
from imbrex._padding import attention_rules, shape_rules
from imbrex._padding.flow import Flow, Rule
from imbrex._padding.marks import Read
from imbrex._padding.rules import RULES, by_rows
from imbrex._runtime.calls import DESCRIBING, tensors_in

GRAPH_RULES: dict[Any, Rule] = {
    **RULES,
    **{function: partial(by_rows, places) for function, places in replacements.ROW_ARGUMENTS.items()},
    **dict.fromkeys((replacements.rotary, replacements.rotary_by_halves), partial(by_rows, [0])),
    **dict.fromkeys((replacements.in_order, replacements.deinterleave), shape_rules.viewed),
    **dict.fromkeys((replacements.attention, replacements.attention_with_sinks), attention_rules.fused_attention),
}
_TRANSPOSES: dict[Any, Any] = {torch.ops.aten.mT: Tensor.t, torch.ops.aten.numpy_T: Tensor.t}  # Dynamo's `mT` and `T`.
_COSTLY = "linear", "matmul", "addmm", "conv1d", "conv2d"


def called_by(node: Node) -> Any:
    """Returns the function that has the rule for a node."""
    return _TRANSPOSES.get(node.target) or function_of(node)


def takes_part(node: Node) -> bool:
    """Says whether a node only picks one of another's results."""
    return node.target in (operator.getitem, getattr) and is_tuple(node.args[0])


def _sizes_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage().nbytes(), tensor.storage_offset(), tensor.shape, tensor.stride()


class Program:
    """What is known of a graph for all calls. A checkpoint's graph is spliced in where the checkpoint stands."""

    def __init__(self, module: GraphModule) -> None:
        self.placeholders = list(module.graph.find_nodes(op="placeholder"))
        self.calls: list[Node] = []
        self.same_as: dict[Node, Any] = {}  # A node that only passes a value on has the node that made it.
        self.outputs = self._splice(module)
        self.order = {node: number for number, node in enumerate(self.calls)}
        self.layouts = {node: self._layout(example(node)) for node in (*self.placeholders, *self.calls)}
        self.writers: defaultdict[StorageWeakRef, list[Node]] = defaultdict(list)
        for node in self.calls:
            for storage in written_storages(node):
                self.writers[storage].append(node)
        # A second run would change its inputs again. A norm's running statistics change in no visible write.
        inputs = {storage_key(example(node)) for node in self.placeholders if is_tensor(node)}
        has_statistics = any(name_of(node) in ("batch_norm", "instance_norm") for node in self.calls)
        self.is_repeatable = inputs.isdisjoint(self.writers) and not has_statistics

    def resolve(self, value: Any) -> Any:
        return map_arg(value, lambda node: self.same_as.get(node, node))

    def _splice(self, module: GraphModule) -> Any:
        for node in module.graph.nodes:
            if is_checkpoint(node):
                inner = getattr(module, node.args[0].target)
                self.same_as.update(
                    zip(inner.graph.find_nodes(op="placeholder"), self.resolve(node.args[1:]), strict=True)
                )
                self.same_as[node] = self._splice(inner)
            elif node.target is operator.getitem and isinstance(whole := self.resolve(node.args[0]), tuple | list):
                self.same_as[node] = whole[node.args[1]]
            elif node.op in ("call_function", "call_method", "call_module"):
                self.calls.append(node)
        return self.resolve(module.graph.output_node().args[0])

    @staticmethod
    def _layout(value: Any) -> Any:
        """Replaces fake tensors by their description, and symbolic sizes by their expressions."""
        if isinstance(value, Tensor):
            return _Layout(storage_key(value), value.dtype, value.requires_grad, Program._layout(_sizes_of(value)))
        if isinstance(value, tuple | list):
            return tuple(map(Program._layout, value))
        return _Symbolic(value.node.expr) if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value


class _Symbolic:
    def __init__(self, expression: Any) -> None:
        self.expression = expression


class _Layout:
    def __init__(self, storage: StorageWeakRef, dtype: torch.dtype, requires_grad: bool, sizes: Any) -> None:
        self.storage, self.dtype, self.requires_grad = storage, dtype, requires_grad
        self.sizes = sizes  # They are those of `_sizes_of`.


class Analysis:
    """Follows marks through one call of a graph."""

    def __init__(self, program: Program, inputs: Sequence[Any], hiding: float) -> None:
        self._program, self._inputs = program, dict(zip(program.placeholders, inputs, strict=True))
        self._symbols: dict[Any, Any] = {}
        self._numbers: dict[Any, Any] = {}
        self._storages: dict[StorageWeakRef, Any] = {}
        self._stand_ins: dict[Node, Any] = {}
        self._nodes: dict[int, Node] = {}  # They go by the identity of their stand-ins.
        self._position = 0
        self.consulted: set[int] = set()  # The result holds as long as these inputs are the same tensors.
        self.flow = Flow(hiding, self._value_of)
        self.proven_rows: set[Node] | None = None  # A proof has shown that these have one marked row for each token.
        for node, value in self._inputs.items():
            self._bind(program.layouts[node], value)

    def follow(self, marks: dict[int, Tensor]) -> None:
        """Takes the marks of inputs by their place, and raises Read if the graph reads them."""
        program = self._program
        for place, of_input in marks.items():
            tensor = self.stand_in(program.placeholders[place])
            self.flow.write(tensor, of_input | self.flow.marks(tensor))
        for node in program.calls:
            self.follow_call(node)

    def start_again(self) -> None:
        """Drops all marks."""
        self.flow = Flow(self.flow.hiding, self._value_of)

    def close(self) -> None:
        """Lets go of the real inputs, or they would look as if something had kept them."""
        self._inputs.clear()

    def _bind(self, layout: Any, value: Any) -> None:
        if isinstance(layout, _Layout) and not isinstance(value, torch.nn.Parameter):  # A parameter's sizes are fixed.
            self._bind(layout.sizes, _sizes_of(value))
        elif isinstance(layout, tuple):
            for pair in zip(layout, value, strict=True):
                self._bind(*pair)
        elif isinstance(layout, _Symbolic):
            self._symbols[layout.expression] = value

    def _number(self, expression: Any) -> Any:
        """Evaluates a symbolic size, or gives None if it depends on data. SymPy is slow, so it gets no product."""
        if expression not in self._numbers:
            if expression.is_Integer:
                number: Any = int(expression)
            elif expression.is_Mul and all(each.is_Integer or each in self._symbols for each in expression.args):
                number = math.prod(map(self._number, expression.args))
            elif getattr(number := expression.xreplace(self._symbols), "free_symbols", None):
                number = None
            self._numbers[expression] = None if number is None else (int if expression.is_integer else float)(number)
        return self._numbers[expression]

    def _concrete(self, layout: Any) -> Any:
        if isinstance(layout, tuple):
            return tuple([each if type(each) is int else self._concrete(each) for each in layout])
        if isinstance(layout, _Symbolic):
            return self._number(layout.expression)
        if not isinstance(layout, _Layout):
            return layout
        size, offset, shape, strides = self._concrete(layout.sizes)
        if None in (size, offset, *shape, *strides):
            raise Read("a tensor whose size depends on data")
        if layout.storage not in self._storages:
            self._storages[layout.storage] = torch.UntypedStorage(size, device="meta")
        tensor = torch.empty(0, dtype=layout.dtype, device="meta").set_(
            self._storages[layout.storage], offset, shape, strides
        )
        return tensor.requires_grad_(layout.requires_grad)

    def stand_in(self, node: Node) -> Any:
        node = self._program.same_as.get(node, node)
        if node not in self._stand_ins:
            value = self._stand_ins[node] = self._concrete(self._program.layouts.get(node))
            self._nodes[id(value)] = node
        return self._stand_ins[node]

    def follow_call(self, node: Node) -> None:
        func, self._position = called_by(node), self._program.order[node]
        if func in DESCRIBING or takes_part(node):
            return
        args, kwargs = map_arg((node.args, dict(node.kwargs)), self.stand_in)
        if any(map(self.flow.shadows.find, tensors_in((args, kwargs)))):
            args = args[:1] if node.target is getattr else args
            self.flow.plan(GRAPH_RULES.get(func), func, args, dict(kwargs))(self.stand_in(node))

    def _sources(self, node: Node) -> set[Node] | None:
        """Returns the nodes that have given a tensor its values so far, unless one is costly or random."""
        program, found, waiting = self._program, set(), [node]
        while waiting:
            if (node := waiting.pop()) in found or not (is_tensor(node) or is_tuple(node)):
                continue
            found.add(node)
            if node.op != "placeholder":
                if may_draw(node) or name_of(node) in _COSTLY or not (name_of(node) or node.target is getattr):
                    return None
                waiting += map(program.resolve, node.all_input_nodes)
            if isinstance(layout := program.layouts[node], _Layout):
                waiting += [w for w in program.writers.get(layout.storage, ()) if program.order[w] < self._position]
        return found

    def _value_of(self, tensor: Tensor) -> Tensor | None:
        node, program = self._nodes.get(id(tensor)), self._program
        if node is None or (sources := self._sources(node)) is None:
            return None
        values = {source: self._inputs[source] for source in sources if source.op == "placeholder"}
        self.consulted.update(map(program.placeholders.index, values))
        for source in sorted(sources - values.keys(), key=program.order.__getitem__):
            real = lambda each: values[each] if each in values else self.stand_in(each)  # noqa: E731
            args, kwargs = map_arg(program.resolve((source.args, source.kwargs)), real)
            function = getattr(Tensor, source.target) if isinstance(source.target, str) else source.target
            values[source] = function(*args, **kwargs)
        return values[node]  # type: ignore[no-any-return]
