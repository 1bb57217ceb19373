"""Applies a rule's proposals to a graph, where that is safe."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from imbrex._dispatch.eligibility import FLOATS, MAX_DIMENSIONS, unsupported_on_device
from imbrex._graph.rules import replacements
from imbrex._graph.rules.layouts import IS_FUSED
from imbrex._graph.rules.nodes import example, has_kernels, is_barrier, is_row_major, is_tensor, is_tuple, name_of
from imbrex._runtime.matrix_units import why_left_to_stock
from imbrex._runtime.measured import SMALLEST_ON_GPU
from imbrex._runtime.native import is_forced
from imbrex._runtime.target import is_gpu

_DRAWING = "dropout", "rand", "bernoulli", "normal", "multinomial", "poisson", "gumbel", "rrelu", "attention"
_SMALL = 1 << 12  # On fewer elements, stock's calls are faster than a fused one that Python makes.


@dataclass
class Rewrite:
    """`function(*args, **kwargs)` computes `outputs`, and replaces all that lies between them and its arguments."""

    outputs: list[Node]
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    kept: tuple[Node, ...] = ()  # The arguments were made from these, which the old nodes use too.
    mixes_types: bool = False  # The function takes this mixture of types, and gives the outputs theirs.
    autocasts: bool = False  # The function casts its arguments as autocast does, and computes in the outputs' type.
    blocks: tuple[Node, ...] = ()  # These arguments are quantised weights, whose bytes the function takes.


Rule = Callable[[Node], Rewrite | None]


def _replaced(rewrite: Rewrite, inputs: set[Node]) -> set[Node]:
    found: set[Node] = set()
    waiting = list(rewrite.outputs)
    while waiting:
        node = waiting.pop()
        if node not in found and node not in inputs and (is_tensor(node) or is_tuple(node)):
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _graph_outputs_of(node: Node) -> set[Node]:
    """Returns the graph's outputs from which a gradient can flow to `node`."""
    seen, waiting = {node}, [node]
    while waiting:
        for user in waiting.pop().users:
            if user not in seen and user.op != "output" and getattr(example(user), "requires_grad", is_tuple(user)):
                seen.add(user)
                waiting.append(user)
    return {found for found in seen if any(user.op == "output" for user in found.users)}


def _have_one_backward_pass(outputs: list[Node]) -> bool:
    """A fused node frees what it saved after the first pass through any of its results."""
    return len({frozenset(_graph_outputs_of(node)) for node in outputs if example(node).requires_grad}) <= 1


def may_draw(node: Node) -> bool:
    """Says whether a node may draw random numbers. Two such nodes must keep their order, or they would swap masks."""
    if node.target in (replacements.add_norm, replacements.attention):
        return bool(node.args[1 if node.target is replacements.add_norm else -1] != 0)
    return any(word in name_of(node) for word in _DRAWING)


def _suits(rewrite: Rewrite, values: list[Any], computed: list[Any]) -> bool:
    """Says whether the call can take all the `values`. Its kernels see only the types of the `computed` ones."""
    if not all(has_kernels(value) and value.dim() <= MAX_DIMENSIONS for value in values):
        return False
    is_mixed = len({value.dtype for value in computed} - {torch.bool}) > 1  # Autocast or promotion is at work.
    return (rewrite.mixes_types or not is_mixed) and len({value.device for value in values}) == 1


def _pays(family: str, values: list[Any], results: list[Any], computed: list[Any], at_any_size: bool) -> bool:
    """Says whether the call is faster than stock's. On a GPU, a result must be as large as those that were measured."""
    if any(why_left_to_stock(value.device, family, value.dtype) for value in computed if value.dtype in FLOATS):
        return False
    if any(is_gpu(value.device) for value in values):
        return not all(statically_known_true(result.numel() < SMALLEST_ON_GPU["vector"]) for result in results)
    return at_any_size or not all(statically_known_true(value.numel() < _SMALL) for value in values)


def _place(rewrite: Rewrite, at_any_size: bool) -> tuple[Node, set[Node]] | None:
    """Returns the node after which the call can stand, and the nodes that it replaces."""
    inputs = set(rewrite.kept)
    map_arg((rewrite.args, rewrite.kwargs), inputs.add)
    if inputs.intersection(rewrite.outputs) or (
        len(rewrite.outputs) > 1 and not _have_one_backward_pass(rewrite.outputs)
    ):
        return None
    replaced = _replaced(rewrite, inputs)
    results = [example(node) for node in replaced if is_tensor(node)]
    values = results + [example(node) for node in inputs if is_tensor(node) and node not in rewrite.blocks]
    family, computed = replacements.FAMILIES.get(rewrite.function, "vector"), results if rewrite.autocasts else values
    if not _suits(rewrite, values, computed):
        return None
    if not (is_forced() or _pays(family, values, results, computed, at_any_size)):
        return None
    if any(unsupported_on_device(value, family=family) for value in computed if value.dtype in FLOATS):
        return None

    anchor = max([min(rewrite.outputs), *inputs])
    for node in replaced:
        others = [user for user in node.users if user not in replaced]
        if node.op == "placeholder" or (others and (node not in rewrite.outputs or min(others) <= anchor)):
            return None
    node, end, draws = min(replaced), max([anchor, *replaced]), any(map(may_draw, replaced))
    while node is not end:
        node = node.next
        if node not in replaced and (is_barrier(node) or (draws and may_draw(node))):
            return None
    return anchor, replaced


def apply(rule: Rule, graph: Graph, *, at_any_size: bool = False) -> None:
    """`at_any_size` also fuses small calls on a CPU, for a caller who makes calls cheap, as a plan does."""
    erased: set[Node] = set()
    for node in list(graph.nodes):
        if node in erased or not is_tensor(node) or (rewrite := rule(node)) is None:
            continue
        if (place := _place(rewrite, at_any_size)) is None:
            continue
        anchor, replaced = place
        involved = {*replaced, *(used for old in replaced for used in old.all_input_nodes)}
        activations = [example(n) for n in involved if is_tensor(n) and example(n).dim() >= example(node).dim()]
        has_other_layouts = not all(is_row_major(value) for value in activations)
        with graph.inserting_before(anchor.next):
            call = graph.call_function(rewrite.function, rewrite.args, rewrite.kwargs)
            call.meta["example_value"] = tuple(map(example, rewrite.outputs))
            for index, output in enumerate(rewrite.outputs):
                result = call if len(rewrite.outputs) == 1 else graph.call_function(operator.getitem, (call, index))
                result.meta = output.meta | {IS_FUSED: has_other_layouts}
                output.replace_all_uses_with(result)
        for old in sorted(replaced, reverse=True):
            graph.erase_node(old)
        erased |= replaced
