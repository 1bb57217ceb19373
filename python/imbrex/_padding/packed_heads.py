"""Runs attention on packed rows, together with the calls that split the heads before it and join them after it.

A packed tensor keeps its axes. The batch's has size one, and the length's has all the real tokens.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from imbrex._graph.rules import replacements
from imbrex._graph.rules.nodes import equal, example, is_tensor, name_of, shape
from imbrex._graph.rules.rewrite import may_draw
from imbrex._ops.attention import try_packed_attention
from imbrex._padding.row_calls import RESHAPES, is_edited, is_part, results_of, row_places
from imbrex._padding.rows import Packing
from imbrex._runtime.target import has_cpu_kernels

_ROTARY = replacements.rotary, replacements.rotary_by_halves


class Axes(NamedTuple):
    """Says where a tensor has the axes of the padded batch."""

    batch: int
    length: int


_OF_ROWS, _OF_HEADS = Axes(batch=0, length=1), Axes(batch=0, length=2)


def _is_attention(node: Node) -> bool:
    return node.target is F.scaled_dot_product_attention


def _token_operands(node: Node) -> Sequence[Any]:
    return node.args[: 3 if _is_attention(node) else 1]


def _other_operands(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((node.args[len(_token_operands(node)) :], node.kwargs), found.append)
    return found


def _only_lays_out(node: Node) -> bool:
    return name_of(node) == "contiguous" or node.target is replacements.in_order


def _kept_axes(node: Node) -> list[Any] | None:
    """Returns the operand's axis for each of the result's, if the call only reorders them or indexes one."""
    order = list(range(len(shape(node.args[0]))))
    numbers = node.args[1] if len(node.args) == 2 and isinstance(node.args[1], tuple | list) else node.args[1:]
    if node.kwargs or not order or not all(type(number) is int for number in numbers):
        return None
    axes = [order[number] for number in numbers] if name_of(node) in ("transpose", "permute", "unbind") else []  # type: ignore[index]
    if name_of(node) == "transpose":
        order[axes[0]], order[axes[1]] = axes[1], axes[0]
        return order
    if name_of(node) == "unbind" or (node.target is operator.getitem and type(node.args[1]) is int):
        return [axis for axis in order if axis != (axes or [0])[0]]
    return axes if name_of(node) == "permute" else None


def _is_table(table: Any, x: Any, axes: Axes) -> bool:
    """Says whether a rotary embedding's table differs only between tokens and between features."""
    sizes = (1,) * (len(shape(x)) - len(shape(table))) + shape(table)
    others = [size for axis, size in enumerate(sizes[:-1]) if axis not in axes]
    by_token = axes.batch < axes.length and equal((sizes[axes.length],), (shape(x)[axes.length],))
    return by_token and equal(tuple(others), (1,) * len(others)) and not is_edited(table)


def _moved_axes(node: Node, axes: Axes) -> Axes | None:
    """Returns the result's axes, if the call only moves its operand's elements and keeps each token's together."""
    x, leading = node.args[0], max(axes) + 1
    if is_part(node) or _only_lays_out(node):
        return axes
    if (kept := _kept_axes(node)) is not None:
        return Axes(*map(kept.index, axes)) if set(axes) <= set(kept) else None
    if name_of(node) in RESHAPES and example(node).dtype == example(x).dtype:
        is_fixed = all(type(size) is int for size in shape(node)[leading:])
        return axes if is_fixed and equal(shape(node)[:leading], shape(x)[:leading]) else None
    return axes if name_of(node) in ("chunk", "split") and row_places(node) == [0] and leading < len(shape(x)) else None


def _computed_axes(node: Node, axes: Axes) -> Axes | None:
    """Returns the result's axes, if the call computes each token's features from that token's own."""
    x = node.args[0]
    if max(axes) + 1 >= len(shape(x)) or not equal(shape(node)[:-1], shape(x)[:-1]) or may_draw(node):
        return None
    if node.target in _ROTARY:
        return axes if all(_is_table(table, x, axes) for table in node.args[1:]) else None
    is_row_wise = name_of(node) not in RESHAPES and node.target is not replacements.add_norm and row_places(node) == [0]
    return axes if is_row_wise else None


class PackedHeads:
    """Finds the calls round each attention that can run packed. `packed` has each row-wise call's packed operands.

    axes: these calls, with the axes of their results.
    also_whole: those of them whose padded result is needed too, as a KV cache needs the keys. They run both ways.
    """

    def __init__(self, attentions: Iterable[Node], packed: Mapping[Node, Sequence[Node]]) -> None:
        self._packed = packed
        self.axes: dict[Node, Axes] = {}
        for attention in attentions:
            found = {attention: _OF_HEADS}
            is_packed = self._has_packed_operands(attention, found) and self._ends_packed(attention, found)
            read = [node for node in found for user in node.users if node in packed.get(user, ())]
            if is_packed and all(found[node] == _OF_ROWS and len(shape(node)) == 3 for node in read):
                self.axes |= found
        self.also_whole: set[Node] = set()
        for node in sorted(self.axes, reverse=True, key=lambda node: list(node.graph.nodes).index(node)):
            if any(node not in packed.get(user, ()) and self.reads_whole(user, node) for user in node.users):
                self.also_whole.add(node)

    def reads_whole(self, user: Node, node: Node) -> bool:
        """Says whether a call that is no packed row-wise one needs an operand in its padded shape."""
        if user not in self.axes or user in self.also_whole:
            return True
        return name_of(user) not in RESHAPES and node in _other_operands(user)

    def _has_packed_operands(self, attention: Node, found: dict[Node, Axes]) -> bool:
        """The values may only be moved. They then keep their marks, so the mask is known to hide the padding."""
        if len(attention.args) < 3 or is_edited(attention) or not has_cpu_kernels(example(attention).device):
            return False
        return all(
            len(shape(operand)) == 4 and self._axes_of(operand, found, may_compute) == _OF_HEADS
            for operand, may_compute in zip(attention.args[:3], (True, True, False), strict=True)
        )

    def _axes_of(self, node: Any, found: dict[Node, Axes], may_compute: bool) -> Axes | None:
        """Follows an operand back to packed rows, and adds the calls on the way to `found`."""
        if node in self._packed:
            return _OF_ROWS if len(shape(node)) == 3 else None
        if not isinstance(node, Node) or not node.op.startswith("call") or not node.args or _is_attention(node):
            return None
        if is_edited(node) or not all(isinstance(result, Tensor) for result in results_of(node)):
            return None
        if not isinstance(node.args[0], Node) or (before := self._axes_of(node.args[0], found, may_compute)) is None:
            return None
        if (axes := _moved_axes(node, before) or (_computed_axes(node, before) if may_compute else None)) is not None:
            found[node] = axes
        return axes

    def _ends_packed(self, node: Node, found: dict[Node, Axes]) -> bool:
        """Follows a result on to the row-wise calls, and adds the calls on the way to `found`."""
        for user in node.users:
            if node in self._packed.get(user, ()):
                continue
            is_moved = is_tensor(user) and user not in self._packed and user.args[:1] == (node,) and not is_edited(user)
            if not is_moved or (axes := _moved_axes(user, found[node])) is None:
                return False
            found[user] = axes
            if not self._ends_packed(user, found):
                return False
        return True


def _reshape(x: Tensor, leading: int, sizes: tuple[int, ...]) -> Tensor:
    return x.reshape(*x.shape[:leading], *sizes)


def _pack_table(packing: Packing, table: Tensor, rank: int, batch: int, length: int) -> Tensor:
    sizes = [1] * (rank - table.dim()) + list(table.shape)
    packed = packing.rows.pack_table(table.reshape(sizes[batch], sizes[length], sizes[-1]))
    sizes[batch], sizes[length] = 1, packed.shape[1]
    return packed.view(sizes)


def _attend(packing: Packing, unpacked: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """If imbrex leaves this attention to stock, the rows have to be unpacked after all."""
    rows = packing.rows
    if not isinstance(out := try_packed_attention(rows.places, *args, **options), str):
        return out
    heads = [rows.unpack(x.transpose(1, 2).flatten(2)).unflatten(2, (x.shape[1], -1)).transpose(1, 2) for x in args[:3]]
    out = unpacked(*heads, *args[3:], **options)
    return rows.pack(out.transpose(1, 2).flatten(2)).unflatten(2, (out.shape[1], -1)).transpose(1, 2)


class HeadCalls:
    """Adds the packed calls to a graph, whose padded and packed results so far are in `whole` and `rows`."""

    def __init__(
        self, heads: PackedHeads, graph: Graph, packing: Node, whole: Mapping[Node, Node], rows: Mapping[Node, Node]
    ) -> None:
        self._heads, self._graph, self._packing, self._whole, self._rows = heads, graph, packing, whole, rows
        self._tables: dict[tuple[Any, ...], Node] = {}

    def add(self, node: Node, lowered: Node) -> Node:
        """Returns the packed result of a call of the fused graph."""
        graph, axes = self._graph, self._heads.axes[node]
        tokens = [self._rows[operand] for operand in _token_operands(node)]
        if _only_lays_out(node):
            return tokens[0]
        if name_of(node) in RESHAPES:
            return graph.call_function(_reshape, (tokens[0], max(axes) + 1, shape(node)[max(axes) + 1 :]))
        if node.target in _ROTARY:
            tables = [self._table(table, len(shape(node)), *axes) for table in node.args[1:]]
            return graph.call_function(lowered.target, (*tokens, *tables))  # type: ignore[arg-type]
        others, options = map_arg((node.args[len(tokens) :], dict(node.kwargs)), self._whole.__getitem__)
        if _is_attention(node):
            unpacked: Any = lowered.target

            def packed_attention(packing: Packing, *args: Any, **options: Any) -> Any:
                return _attend(packing, unpacked, *args, **options)

            return graph.call_function(packed_attention, (self._packing, *tokens, *others), dict(options))
        return graph.create_node(lowered.op, lowered.target, (*tokens, *others), dict(options))

    def _table(self, table: Any, *layout: int) -> Node:
        """Queries and keys mostly share their tables, which are then packed once."""
        if (key := (table, *layout)) not in self._tables:
            self._tables[key] = self._graph.call_function(_pack_table, (self._packing, self._whole[table], *layout))
        return self._tables[key]
