"""Makes a second version of a block's graph, whose row-wise calls run on the real tokens alone.

A call is packed if it reads what such calls derive from the block's input, or if only packed calls read its result.
Any other call gets its operands unpacked.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from imbrex import _torch_compat as compat
from imbrex._compile import fused
from imbrex._compile.nodes import equal, example, has_kernels, is_tensor, is_tuple, lies_by_rows, name_of, shape
from imbrex._eager.mode import setting
from imbrex._ops import rowwise
from imbrex._ops.eligibility import FLOATS
from imbrex._ops.packing import Padding, of_block, with_rank
from imbrex._runtime.native import native

_PLANS = "imbrex_packed"  # in a module's metadata


def pack(x: Tensor) -> Tensor:
    return _padding().pack(x)


def unpack(x: Tensor) -> Tensor:
    return _padding().unpack(x)


def _padding() -> Padding:
    assert of_block.padding is not None
    return of_block.padding


def _attending(attention: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def attend(*args: Any, **kwargs: Any) -> Tensor:
        return _padding().attend(attention, args, kwargs)

    return attend


def _results(node: Node) -> Sequence[Any]:
    return example(node) if is_tuple(node) else [example(node)]


def _is_part(node: Node) -> bool:
    return node.target is operator.getitem and is_tuple(node.args[0]) and isinstance(node.args[1], int)


def _is_edited(node: Node) -> bool:
    is_set = any(name_of(user).endswith("_") for user in node.users)  # as by `requires_grad_`
    return is_set or any(isinstance(value, Tensor) and compat.version_of(value) > 0 for value in _results(node))


def _row_operands(node: Node) -> list[Node]:
    """Those with a row for each of the result's. Empty if the call is of another kind."""
    if _is_part(node):
        return node.all_input_nodes
    name, (args, options) = name_of(node), map_arg((node.args, node.kwargs), example)
    name = name[1:] if name in ("iadd", "isub", "imul") else name.removesuffix("_")
    places = fused.ROW_ARGUMENTS.get(node.target) or rowwise.row_arguments(name, args, options)
    operands: list[Any] = [node.args[place] for place in places if node.args[place] is not None]
    if not operands or not all(isinstance(value, Tensor) for value in _results(node)):
        return []
    if name in rowwise.RESHAPES:
        return operands if equal(shape(node)[-1:], shape(operands[0])[-1:]) else []
    leading = [value.shape[:-1] for value in (*_results(node), *map(example, operands))]
    is_also_whole = any(arg in operands for place, arg in enumerate(node.args) if place not in places)
    return operands if not is_also_whole and all(equal(each, leading[0]) for each in leading) else []


class _PackedGraph:
    """For the tokens in one placeholder. It is planned before the calls are rerouted, and built at its first use."""

    def __init__(self, module: GraphModule, tokens: Node, operands: dict[Node, list[Node]]) -> None:
        self._module, self._operands = module, operands
        nodes, (first, second, _) = list(module.graph.nodes), shape(tokens)

        def has_rows(value: Any) -> bool:
            is_float = isinstance(value, Tensor) and has_kernels(value) and value.dtype in FLOATS
            return is_float and any(equal(value.shape[:-1], rows) for rows in ((first, second), (first * second,)))

        def is_rowwise(node: Node) -> bool:
            values = (value for each in (node, *operands[node]) for value in _results(each))
            return bool(operands[node]) and all(map(has_rows, values))

        def can_pack(node: Node) -> bool:
            keeps_layout = name_of(node) in ("chunk", "split") or all(map(lies_by_rows, _results(node)))
            return keeps_layout and not _is_edited(node) and (not is_tuple(node) or all(map(_is_part, node.users)))

        derived, self._packed = {tokens}, set[Node]()
        for node in nodes:
            if not derived.isdisjoint(operands[node]) and is_rowwise(node):
                derived.add(node)
                if node.args[0] in self._packed if _is_part(node) else can_pack(node):
                    self._packed.add(node)
        for node in reversed(nodes):
            is_wanted_packed = node.users and all(self._reads_packed(user, node) for user in node.users)
            if is_wanted_packed and is_tensor(node) and not _is_part(node) and is_rowwise(node) and can_pack(node):
                self._packed.add(node)
        self._edited = {node for node in nodes if _is_edited(node)}
        self._ranks = {node: len(shape(node)) for node in self._packed if name_of(node) in rowwise.RESHAPES}
        self._attention = {node for node in nodes if node.target is F.scaled_dot_product_attention}

    def _reads_packed(self, user: Node, node: Node) -> bool:
        return user in self._packed and node in self._operands[user]

    @cached_property
    def forward(self) -> Callable[..., Any]:
        graph = Graph()
        whole: dict[Node, Node] = {}
        packed: dict[Node, Node] = {}

        def operand(user: Node, node: Node) -> Node:
            if not self._reads_packed(user, node):
                return whole[node]
            return packed.get(node) or graph.call_function(pack, (whole[node],))  # after any edit

        for node in self._module.graph.nodes:
            if node in self._ranks:
                copy = graph.call_function(with_rank, (operand(node, self._operands[node][0]), self._ranks[node]))
            else:
                copy = graph.node_copy(node, partial(operand, node))
            if node in self._attention:
                copy.target = _attending(copy.target)  # type: ignore[arg-type]
            # Converted at once, so that gradients are on just as they were for the call.
            readers = {self._reads_packed(user, node) for user in node.users}
            if node in self._packed:
                packed[node] = copy
                if False in readers:
                    whole[node] = graph.call_function(unpack, (copy,))
            else:
                whole[node] = copy
                if True in readers and node not in self._edited:
                    packed[node] = graph.call_function(pack, (copy,))
        return GraphModule(self._module, graph).forward


def plan(module: GraphModule) -> None:
    """For each argument that could be the tokens."""
    operands = {node: _row_operands(node) for node in module.graph.nodes}
    arguments = enumerate(module.graph.find_nodes(op="placeholder"))
    module.meta[_PLANS] = {at: _PackedGraph(module, node, operands) for at, node in arguments if len(shape(node)) == 3}


def forward_for(module: GraphModule, args: Sequence[Any]) -> Callable[..., Any]:
    """What to call with `args`, now or with the copies of them that a checkpoint has kept."""
    if (padding := of_block.padding) is None:
        return module.forward
    plans = module.meta.get(_PLANS, {})
    if (place := next((at for at in plans if args[at] is padding.tokens), None)) is None:
        return module.forward
    mask_place = next((at for at, arg in enumerate(args) if arg is padding.mask), None)
    indices = padding[2:]

    def forward(*args: Any) -> Any:
        own = Padding(args[place], None if mask_place is None else args[mask_place], *indices)
        return native.call_between([setting(of_block, "padding", own)], plans[place].forward, args, {})

    return forward
