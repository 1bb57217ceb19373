"""Describes a call of a block, and the graph that Dynamo finds for it."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn
from torch.fx import GraphModule

from imbrex._eager.scope import is_in_function

if TYPE_CHECKING:
    from imbrex._graph.compile_graph import Lowered
    from imbrex._graph.plan.symbols import Labels

# It takes a function that runs a graph, or an option's version of that, and returns one that runs it as plans.
Planner = Callable[[Callable[..., Any], "Sequence[Labels]"], Callable[..., Any]]


class BlockCall:
    """The arguments of a block's `forward`. `notes` come back in a checkpoint's recomputation of this call."""

    # An option that runs graphs in its own way puts a function here, which takes what `run_graph` does.
    graph_runner: ClassVar[Callable[..., Any] | None] = None

    def __init__(self, block: nn.Module, args: Any, kwargs: dict[str, Any], notes: dict[str, Any]) -> None:
        self.block, self.args, self.kwargs, self.notes = block, args, kwargs, notes
        self.is_in_function = is_in_function()
        self.on_return: list[Callable[[Any], None]] = []  # These are given what the block returns.

    def run_graph(self, graph: "BlockGraph", *inputs: Any) -> Any:
        """Runs the graph on the tensors and sizes that Dynamo has gathered from the arguments and from the block."""
        return graph.run(*inputs) if BlockCall.graph_runner is None else BlockCall.graph_runner(self, graph, inputs)


class BlockGraph:
    """A block's graph in its three forms: fused, lowered and planned. The modules that it imports late load slowly."""

    def __init__(self, name: str, module: GraphModule, inputs: Sequence[Any]) -> None:
        from imbrex._graph.compile_graph import fuse
        from imbrex._graph.faithful import why_not_repeatable

        self.name, self.why_refused = name, why_not_repeatable(module, inputs)
        if not self.why_refused:
            fuse(module, at_any_size=True)
        self.fused = module

    @cached_property
    def lowered(self) -> "Lowered":
        from imbrex._graph.compile_graph import copy_of, lower

        return lower(copy_of(self.fused), at_any_size=True)

    @cached_property
    def labels(self) -> "list[Labels]":
        """Says which sizes of each input can change."""
        from imbrex._graph.plan.symbols import labels_of
        from imbrex._graph.rules.nodes import example

        return [labels_of(example(node)) for node in self.fused.graph.find_nodes(op="placeholder")]

    @cached_property
    def run(self) -> Callable[..., Any]:
        from imbrex._graph.compile_graph import runner

        return self.planner(runner(*self.lowered), self.labels)

    @cached_property
    def planner(self) -> Planner:
        from imbrex._graph.faithful import why_not_recordable
        from imbrex._graph.plan.planned import Planned

        return partial(Planned, self.name, why_not=why_not_recordable(self.fused))
