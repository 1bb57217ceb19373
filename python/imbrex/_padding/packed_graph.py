"""Makes a version of a block's graph whose row-wise calls run on packed rows.

A call is packed only if the analysis has marked every skipped row of its result, so leaving those rows out cannot
change anything that is read. Attention joins them where `packed_heads` finds a way. Any other call gets its operands
unpacked.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from imbrex._graph.block_call import BlockGraph
from imbrex._graph.compile_graph import parts_of, runner
from imbrex._graph.lowering import is_checkpoint
from imbrex._graph.plan.symbols import Labels, labels_of
from imbrex._graph.rules import replacements
from imbrex._graph.rules.nodes import (
    dropout_arguments,
    example,
    is_tensor,
    is_tuple,
    name_of,
    shape,
)
from imbrex._ops.dropout import draw_seed, dropout
from imbrex._padding.analysis import Analysis
from imbrex._padding.marks import DIFFERS
from imbrex._padding.packed_heads import HeadCalls, PackedHeads
from imbrex._padding.row_calls import RESHAPES, is_edited, is_part, row_operands
from imbrex._padding.rows import Packing, Padding, Rows

_LAYOUTS = *RESHAPES, "transpose", "permute", "contiguous"


def _differs_in_rows(marks: Tensor, result: Tensor, is_skipped: Tensor) -> bool:
    if marks.shape[-1] == 1 and marks.numel() == is_skipped.numel() and marks.flatten().equal(is_skipped.flatten()):
        return True  # As is usual, just those rows are marked.
    return bool(((marks == DIFFERS).all(-1) | ~is_skipped.view(result.shape[:-1])).all())


def _mask_of(node: Node) -> Any:
    return node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")


def _pack(packing: Packing, x: Tensor) -> Tensor:
    return packing.rows.pack(x)


def _unpack(packing: Packing, x: Tensor) -> Tensor:
    return packing.rows.unpack(x)


def _with_rank(packed: Tensor, rank: int) -> Tensor:
    return packed if packed.dim() == rank else packed.squeeze(0) if rank == 2 else packed.unsqueeze(0)


def _dropout(packing: Packing, x: Tensor, p: float) -> Any:
    return dropout(x, float(p), draw_seed(x.device), packing.rows.skipped_rows(x)) if p else x


def _add_norm(packing: Packing, x: Tensor, *args: Any) -> Any:
    return replacements.add_norm(x, *args, skipped_rows=packing.rows.skipped_rows(x))  # type: ignore[misc]


def _own_mask(packing: Packing, name: str) -> Tensor:
    return packing.masks[name]


class Packer:
    """Packs one graph. It reads the calls from the `fused` form, and copies them from the `lowered` one."""

    def __init__(self, graph: BlockGraph) -> None:
        self._fused, self._lowered, self._planner = graph.fused, graph.lowered, graph.planner
        self._labels = [labels_of(example(node)) for node in graph.fused.graph.find_nodes(op="placeholder")]
        nodes = [node for part in parts_of(graph.fused) for node in part.graph.nodes]
        self._operands = {node: operands for node in nodes if (operands := row_operands(node))}
        self._attentions = {
            node: f"{number}" for number, node in enumerate(nodes) if node.target is F.scaled_dot_product_attention
        }
        self._heads: dict[tuple[frozenset[Node], bool], PackedHeads] = {}
        self._built: dict[tuple[frozenset[Node], PackedHeads, tuple[str, ...]], Callable[..., Any]] = {}

    def pack(self, analysis: Analysis, padding: Padding, tokens: int) -> Callable[..., Any] | None:
        """Returns a function that runs the graph packed, unless there is no call to pack. `tokens` is their place."""
        packed = {node for node in self._operands if self._is_skipped_anyway(node, analysis, padding.is_skipped)}
        packed -= {node for node in packed if is_part(node) and node.args[0] not in packed}
        if not packed:
            return None
        heads = self._packed_heads(frozenset(packed), padding.has_holes)
        masks = {
            name: mask
            for node, name in self._attentions.items()
            if node not in heads.axes
            and self._ends_packed(node, packed)
            and (mask := self._thinned_mask(node, analysis, padding)) is not None
        }
        if (key := (frozenset(packed), heads, tuple(masks))) not in self._built:
            self._built[key] = self._planned(*key, token_labels=self._labels[tokens][:2])
        return partial(self._built[key], *padding.rows, *masks.values())

    def _packed_heads(self, packed: frozenset[Node], has_holes: bool) -> PackedHeads:
        if (key := (packed, has_holes)) not in self._heads:
            operands = {node: self._operands[node] for node in packed}
            self._heads[key] = PackedHeads(() if has_holes else self._attentions, operands)
        return self._heads[key]

    def _planned(
        self, packed: frozenset[Node], heads: PackedHeads, masked: tuple[str, ...], token_labels: Labels
    ) -> Callable[..., Any]:
        """Returns the packed graph as plans. Its inputs are the indices, the masks, and those of the whole graph."""
        run = runner(
            self._build(self._fused, self._lowered.module, packed, heads, frozenset(masked)), self._lowered.left
        )
        first_mask = len(Rows._fields)

        def run_packed(*inputs: Any) -> Any:
            masks, own = inputs[first_mask : first_mask + len(masked)], inputs[first_mask + len(masked) :]
            return run(Packing(Rows(*inputs[:first_mask]), dict(zip(masked, masks, strict=True))), *own)

        can_change = any(label is not None for label in token_labels)
        of_masks = [[(name, axis) if can_change else None for axis in range(4)] for name in masked]
        labels = [["rows"], ["rows"], ["rows"], token_labels, token_labels, *of_masks, *self._labels]
        return self._planner.plan(self._lowered.module, run_packed, labels)

    def _is_skipped_anyway(self, node: Node, analysis: Analysis, is_skipped: Tensor) -> bool:
        if analysis.proven_rows is not None:
            return node in analysis.proven_rows
        results = analysis.stand_in(node)
        operands = [] if is_part(node) else list(map(analysis.stand_in, self._operands[node]))
        results = results if isinstance(results, tuple) else [results]
        if any(value.shape[:-1] not in (is_skipped.shape, (is_skipped.numel(),)) for value in (*results, *operands)):
            return False
        return all(_differs_in_rows(analysis.flow.marks(result), result, is_skipped) for result in results)

    def _ends_packed(self, node: Node, packed: set[Node]) -> bool:
        """Says whether a result is only laid out anew and packed. Nothing else may meet its rows of zeros."""
        return all(
            user in packed or (name_of(user) in _LAYOUTS and self._ends_packed(user, packed))
            for user in node.users
            if is_tensor(user) or is_tuple(user) or user.op == "output"
        )

    @staticmethod
    def _thinned_mask(node: Node, analysis: Analysis, padding: Padding) -> Tensor | None:
        if not is_tensor(mask := _mask_of(node)) or example(mask).dtype != torch.bool or is_edited(mask):
            return None
        values, result = analysis.flow.values(analysis.stand_in(mask)), analysis.stand_in(node)
        if values is None or values.dim() != 4 or result.dim() != 4 or is_edited(node):
            return None
        unread = (analysis.flow.marks(result) == DIFFERS).all(-1, keepdim=True).all(1, keepdim=True)
        return values & ~unread

    def _build(
        self,
        module: GraphModule,
        lowered: GraphModule,
        packed: frozenset[Node],
        heads: PackedHeads,
        masked: frozenset[str],
    ) -> GraphModule:
        graph, inner = Graph(), {}
        packing = graph.placeholder("imbrex_packing")
        whole: dict[Node, Node] = {}
        rows: dict[Node, Node] = {}
        head_calls = HeadCalls(heads, graph, packing, whole, rows)

        def reads_packed(user: Node, node: Node) -> bool:
            return user in packed and node in self._operands[user]

        def operand(user: Node, node: Node) -> Node:
            if not reads_packed(user, node):
                return whole[node]
            return rows.get(node) or graph.call_function(_pack, (packing, whole[node]))  # That is after any edit.

        def finish(node: Node, copy: Node) -> None:
            """Converts a result at once, so that gradients are on or off just as they were for its call."""
            if node in packed:
                rows[node] = copy
                if any(not reads_packed(user, node) and heads.reads_whole(user, node) for user in node.users):
                    whole[node] = graph.call_function(_unpack, (packing, copy))
            else:
                whole[node] = copy
                if any(reads_packed(user, node) for user in node.users) and not is_edited(node):
                    rows[node] = graph.call_function(_pack, (packing, copy))

        for node, low in zip(module.graph.nodes, lowered.graph.nodes, strict=True):
            if node in heads.axes:
                rows[node] = head_calls.add(node, low)
                if node not in heads.also_whole:
                    continue
            args, kwargs = map_arg((node.args, node.kwargs), partial(operand, node))
            op, target, kwargs = low.op, low.target, dict(kwargs)
            if is_checkpoint(node):
                name, args = node.args[0].target, (args[0], packing, *args[1:])
                inner[name] = self._build(getattr(module, name), getattr(lowered, name), packed, heads, masked)
            elif self._attentions.get(node) in masked:
                mask = graph.call_function(_own_mask, (packing, self._attentions[node]))
                args, kwargs = (
                    ((*args[:3], mask, *args[4:]), kwargs) if len(args) > 3 else (args, kwargs | {"attn_mask": mask})
                )
            elif node in packed and (call := self._packed_call(node, packing, args, partial(operand, node))):
                op, (target, args), kwargs = "call_function", call, {}
            finish(node, graph.create_node(op, target, args, kwargs, name=node.name))
        result = GraphModule(lowered, graph)
        result.meta.update(lowered.meta)
        for name, part in inner.items():
            setattr(result, name, part)
        return result

    @staticmethod
    def _packed_call(node: Node, packing: Node, args: Any, operand: Callable[[Node], Node]) -> tuple[Any, Any] | None:
        """Returns another function and its arguments, for the calls that have to know of the packing."""
        if name_of(node) in RESHAPES:
            return _with_rank, (args[0], len(shape(node)))
        if dropping := dropout_arguments(node):
            return _dropout, (packing, args[0], map_arg(dropping[1], operand))
        return (_add_norm, (packing, *args)) if node.target is replacements.add_norm else None
