"""Shows once, for all sizes and masks, that a graph keeps the rows of its tokens apart everywhere but in attention.

The analysis of a call then only has to look at the attentions, and at the masks that they get. The proof knows the
calls that ordinary blocks make. If a graph has any other, each of its calls is analysed in full.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from imbrex._graph.rules import replacements
from imbrex._graph.rules.nodes import example, is_tensor, is_tuple, storage_key, written_storages
from imbrex._padding import attention_rules, rules, shape_rules
from imbrex._padding.analysis import GRAPH_RULES, Analysis, Program, called_by, takes_part
from imbrex._padding.marks import no_marks, only_differing
from imbrex._runtime.calls import DESCRIBING

_ATTENTIONS = attention_rules.attention, attention_rules.fused_attention, attention_rules.multi_head_attention


class _Unproven(Exception):
    """The graph has a call that the proof does not know."""


class _Rows(NamedTuple):
    """Says that a tensor is marked just as the [first, second, features] input at `place` is.

    `axes` says where those first two axes lie in it. They are the same if the two have been flattened into one, and
    an axis of size one lies nowhere.
    """

    place: int
    axes: tuple[int | None, ...]


def _expressions(sizes: Sequence[Any]) -> list[Any]:
    """Symbolic sizes would tie the graph to this call if they were compared, and their expressions do not."""
    return [size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes]


def _contiguous_strides(tensor: Tensor) -> list[Any]:
    shape = _expressions(tensor.shape)
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _only(found: list[Any]) -> Any:
    if len(found) != 1:
        raise _Unproven
    return found[0]


class Proof:
    """Holds for one graph, with marks in the rows of the inputs at `places`."""

    def __init__(self, program: Program, places: Sequence[int]) -> None:
        self._program = program
        self._sizes = {place: _expressions(example(program.placeholders[place]).shape[:2]) for place in places}
        self._rows: dict[Node, Any] = {  # A node with several results has a list.
            program.placeholders[place]: _Rows(place, tuple(None if n == 1 else at for at, n in enumerate(sizes)))
            for place, sizes in self._sizes.items()
        }
        self._attentions: list[Node] = []
        try:
            for node in program.calls:
                marked = [each for each in self._operands(node) if each in self._rows]
                if marked and (rows := self._prove(node, marked)) is not None:
                    self._rows[node] = rows
            self.holds = not any(is_tuple(output) for output in program.outputs)
        except _Unproven:
            self.holds = False
        proven = self._rows if self.holds else {}
        self._by_token = {place: {node for node in proven if self._has_token_rows(node, place)} for place in places}

    def _operands(self, node: Node) -> list[Any]:
        """Returns the nodes that a call is given."""
        found: list[Node] = []
        map_arg(self._program.resolve((node.args, node.kwargs)), found.append)
        return found

    def _prove(self, node: Node, marked: list[Node]) -> Any:
        """Returns the rows of a call's results, or None if they have no marks."""
        func, args = called_by(node), self._program.resolve(node.args)
        if func in DESCRIBING or (rule := GRAPH_RULES.get(func)) is shape_rules.described:
            return None
        if takes_part(node) and isinstance(args[1], int):
            return self._rows[args[0]][args[1]]
        if rule is None or not args or written_storages(node) or not all(map(is_tensor, marked)):
            raise _Unproven
        results = example(node) if is_tuple(node) else [example(node)]
        if rule in _ATTENTIONS:
            rows = self._attended(node, marked, results)
        elif func is not replacements.in_order and rule in shape_rules.VIEWING:
            if marked != [args[0]] or sum(map(is_tensor, self._operands(node))) > 1:
                raise _Unproven
            rows = [self._viewed(args[0], result, is_reshape=rule is shape_rules.reshaped) for result in results]
        else:
            self._check_row_wise(node, rule, marked)
            rows = [_only([*{self._broadcast(each, result) for each in marked}]) for result in results]
        return rows if is_tuple(node) else rows[0]

    def _check_row_wise(self, node: Node, rule: Any, marked: list[Node]) -> None:
        args, kwargs = self._program.resolve((node.args, node.kwargs))
        if rule in (*rules.ELEMENT_BY_ELEMENT, shape_rules.concatenated):
            # A factor for each token may be a mask that ends the marks, which only its values can show.
            rows, rank = self._rows[marked[0]], example(marked[0]).dim()
            for factor in self._operands(node) if rule is rules.mul else ():
                sizes = [1] * rank + _expressions(example(factor).shape if is_tensor(factor) else [])
                if factor not in marked and all(at is None or sizes[at - rank] != 1 for at in rows.axes):
                    raise _Unproven
            return
        if isinstance(rule, partial) and rule.func is rules.by_rows:
            places, mixed = rule.args[0], 1
        elif rule is rules.linear and len(args) > 1 and example(args[1]).dim() == 2:
            places, mixed = [0], 1
        elif rule is rules.norm and len(args) > 1 and isinstance(args[1], tuple | list):
            places, mixed = [0], len(args[1])
        elif rule is shape_rules.converted or node.target is replacements.in_order:
            places, mixed = [0], 0
        else:
            raise _Unproven
        others: list[Node] = []
        map_arg(([arg for at, arg in enumerate(args) if at not in places], kwargs), others.append)
        for each in marked:
            first_mixed = example(each).dim() - mixed
            if each in others or any(at is not None and at >= first_mixed for at in self._rows[each].axes):
                raise _Unproven

    def _attended(self, node: Node, marked: list[Node], results: Sequence[Any]) -> list[_Rows | None]:
        """The result is marked as the queries are, if the mask hides the marked keys. Each call checks that."""
        query = self._program.resolve(node.args[0])
        if any(result is not None for result in results[1:]):  # These are the weights of the attention.
            raise _Unproven
        self._attentions.append(node)
        return [self._broadcast(query, results[0]) if query in marked else None, *[None] * len(results[1:])]

    def _broadcast(self, operand: Node, result: Any) -> _Rows:
        """Returns the rows of a result whose last axes are those of the operand."""
        if not isinstance(result, Tensor) or (more := result.dim() - example(operand).dim()) < 0:
            raise _Unproven
        rows, old, new = self._rows[operand], _expressions(example(operand).shape), _expressions(result.shape)
        if any(at is not None and old[at] != new[at + more] for at in rows.axes):
            raise _Unproven
        return _Rows(rows.place, tuple(None if at is None else at + more for at in rows.axes))

    def _viewed(self, operand: Node, result: Any, is_reshape: bool) -> _Rows:
        """Finds the tokens' axes in a view by their sizes and strides. A reshape is a view of a contiguous copy."""
        rows, old = self._rows[operand], example(operand)
        if not isinstance(result, Tensor) or result.dtype != old.dtype:
            raise _Unproven
        if not is_reshape and storage_key(result) != storage_key(old):
            raise _Unproven
        before, after = (_contiguous_strides(t) if is_reshape else _expressions(t.stride()) for t in (old, result))
        sizes, steps = self._sizes[rows.place], [None if at is None else before[at] for at in rows.axes]
        if 0 in steps:
            raise _Unproven
        if None not in rows.axes and rows.axes[0] == rows.axes[1]:
            steps[0] = steps[0] * sizes[1]
        axes = list(enumerate(zip(_expressions(result.shape), after, strict=True)))
        flat = [at for at, axis in axes if axis == (sizes[0] * sizes[1], steps[1])]
        if None not in steps and flat and steps[0] == steps[1] * sizes[1]:
            return _Rows(rows.place, (_only(flat),) * 2)
        found = [[at for at, axis in axes if axis == wanted] for wanted in zip(sizes, steps, strict=True)]
        return _Rows(rows.place, tuple(None if s is None else _only(f) for s, f in zip(steps, found, strict=True)))

    def _has_token_rows(self, node: Node, place: int) -> bool:
        """Says whether each of a call's results has one row for each token, in the tokens' order."""
        first, second = self._sizes[place]
        rows, results = (self._rows[node], example(node)) if is_tuple(node) else ([self._rows[node]], [example(node)])
        # A reshape changes its operand's rows, so that has to have them in this order too.
        is_reshape = node.op != "placeholder" and GRAPH_RULES.get(called_by(node)) is shape_rules.reshaped
        return all(
            each is not None
            and each.place == place
            and each.axes != (1, 0)
            and result.dim() - 1 not in each.axes
            and _expressions(result.shape[:-1]) in ([first, second], [first * second])
            for each, result in zip(rows, results, strict=True)
        ) and (not is_reshape or self._has_token_rows(self._program.resolve(node.args[0]), place))

    def _marks_of(self, rows: _Rows | None, value: Any, marks: dict[int, Tensor]) -> Tensor:
        """Lays the marks of an input along the axes that they have in another tensor."""
        if rows is None:
            return no_marks(0)
        of_input, shape = marks[rows.place], [1] * value.dim()
        for axis, size in zip(rows.axes, of_input.shape, strict=False):
            shape[axis or 0] *= size
        if of_input.shape == tuple(shape) and rows.axes != (1, 0):
            return of_input
        is_swapped = None not in rows.axes and rows.axes[0] > rows.axes[1]  # type: ignore[operator]
        return (of_input.transpose(0, 1) if is_swapped else of_input).reshape(shape)

    def follow(self, analysis: Analysis, marks: dict[int, Tensor], tokens: int | None) -> list[Tensor] | None:
        """Returns the marks of the outputs, or None if an attention spreads them. Raises Read if one reads them.

        `tokens` is the place of the input whose rows are to be skipped.
        """
        marks = {place: only_differing(each) for place, each in marks.items()}
        for node in self._attentions:
            for each in self._operands(node):
                if each in self._rows:
                    analysis.flow.write(analysis.stand_in(each), self._marks_of(self._rows[each], example(each), marks))
            analysis.follow_call(node)
            rows, result = self._rows.get(node), analysis.stand_in(node)
            rows, result = (rows[0], result[0]) if isinstance(rows, list) else (rows, result)
            if (analysis.flow.marks(result) > self._marks_of(rows, result, marks)).any():
                return None
        analysis.proven_rows = set() if tokens is None else self._by_token[tokens]
        return [self._marks_of(self._rows.get(output), example(output), marks) for output in self._program.outputs]
