"""Cuts a graph into segments where autograd has to see what happens between them. Each segment gets its own plans.

There are two such places. A result that the graph goes on to use, as a loss uses the logits, must get its gradient
from autograd, since the caller may hook or retain that. And another library's operator brings its own backward pass in
Python, which a recording would freeze.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node

from imbrex import _torch_compat as compat
from imbrex._graph.rules.nodes import example, is_tensor


class Segment(NamedTuple):
    module: GraphModule
    inputs: list[Node]  # These and the next are nodes of the whole graph.
    outputs: list[Node]
    operator: str  # It is the name of the other library's operator, if that is all that the segment calls.


def _is_differentiable(node: Node) -> bool:
    return is_tensor(node) and bool(example(node).requires_grad)


def _runs(calls: list[Node], results: list[Node]) -> list[list[Node]]:
    """Returns the calls in order, as one list for each segment."""
    runs: list[list[Node]] = [[]]
    main = [node for node in results if _is_differentiable(node)]
    for node in calls:
        if compat.is_foreign_operator(node.target) and len(main) <= 1:
            runs += [[node], []]
        elif len(runs) > 1 and not runs[-1] and node.args[:1] == (runs[-2][0],) and not is_tensor(runs[-2][0]):
            runs[-2].append(node)  # It takes one of that operator's results out of their tuple.
        else:
            runs[-1].append(node)
            if len(main) > 1 and node in main and all(_is_settled(each, node, results) for each in runs[-1]):
                runs.append([])
    return [run for run in runs if run]


def _is_settled(node: Node, last: Node, results: list[Node]) -> bool:
    """Says whether the calls after `last` need nothing of a node, unless it is a result of the graph."""
    return node in results or all(user <= last for user in node.users)


def _segment(module: GraphModule, run: list[Node]) -> Segment:
    inside = set(run)
    used = {used: None for node in run for used in node.all_input_nodes if used not in inside}
    outputs = [node for node in run if not inside.issuperset(node.users)]
    graph, inputs = Graph(), [node for node in used if node.op != "get_attr"]
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in (*(node for node in used if node.op == "get_attr"), *run):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    operator = str(run[0].target) if compat.is_foreign_operator(run[0].target) else ""
    return Segment(GraphModule(module, graph), inputs, outputs, operator)


def segments_of(module: GraphModule, side_results: Collection[int]) -> list[Segment]:
    """Returns the segments, or none if the graph needs no cut. `side_results` has the places of those to overlook."""
    (results,) = module.graph.output_node().args
    if not isinstance(results, tuple | list) or not all(isinstance(node, Node) for node in results):
        return []
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    runs = _runs(calls, [node for place, node in enumerate(results) if place not in side_results])  # type: ignore[misc]
    return [_segment(module, run) for run in runs] if len(runs) > 1 else []


def in_turn(module: GraphModule, segments: list[Segment], functions: list[Callable[..., Any]]) -> Callable[..., Any]:
    """Returns a function that stands for the whole graph. It runs each segment through its own function."""
    placeholders, results = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args[0]

    def run(*inputs: Any) -> tuple[Any, ...]:
        values = dict(zip(placeholders, inputs, strict=True))
        for segment, function in zip(segments, functions, strict=True):
            values.update(zip(segment.outputs, function(*map(values.__getitem__, segment.inputs)), strict=True))
        return tuple(map(values.__getitem__, results))  # type: ignore[arg-type]

    return run
