"""Describes a call of a block, and the graph that Dynamo finds for it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torch import nn
from torch.fx import GraphModule

from imbrex import _dynamo_compat as dynamo_compat
from imbrex._eager.scope import is_in_function

if TYPE_CHECKING:
    from imbrex._graph.compile_graph import Lowered
    from imbrex._graph.plan.planner import Planner


class GraphRun(NamedTuple):
    graph: "BlockGraph"
    inputs: tuple[Any, ...]
    outputs: Sequence[Any]


class BlockCall:
    """The arguments of a block's `forward`. `notes` come back in a checkpoint's recomputation of this call."""

    # An option that runs graphs in its own way puts a function here, which takes what `run_graph` does.
    graph_runner: ClassVar[Callable[..., Any] | None] = None

    keeps_every_row = False  # The graph runs as it is, whatever the options.
    may_be_repeated = False  # Later layers may take a shortcut. A runner that has to see each of them takes this back.
    graph_run: GraphRun | None = None  # Such a call notes that run.
    traced_arguments: dict[str, Any]  # Dynamo's guards were given these.

    def __init__(self, block: nn.Module, args: Any, kwargs: dict[str, Any], notes: dict[str, Any]) -> None:
        self.block, self.args, self.kwargs, self.notes = block, args, kwargs, notes
        self.is_in_function = is_in_function()
        self.on_return: list[Callable[[Any], None]] = []  # These are given what the block returns.

    def run_graph(self, graph: "BlockGraph", *inputs: Any) -> Any:
        """Runs the graph on the tensors and sizes that Dynamo has gathered from the arguments and from the block."""
        runner = None if self.keeps_every_row else BlockCall.graph_runner
        outputs = graph.run(*inputs) if runner is None else runner(self, graph, inputs)
        if self.may_be_repeated:
            self.graph_run = GraphRun(graph, inputs, outputs)
        return outputs


class BlockGraph:
    """A block's graph in its three forms: fused, lowered and planned. The modules that it imports late load slowly."""

    def __init__(self, name: str, module: GraphModule, inputs: Sequence[Any]) -> None:
        from imbrex._graph.compile_graph import fuse
        from imbrex._graph.faithful import why_not_repeatable, writes_inputs

        self.name, self.why_refused = name, why_not_repeatable(module, inputs)
        self.writes_inputs = writes_inputs(module)
        used = [dynamo_compat.example_value(node) for node in module.graph.find_nodes(op="placeholder") if node.users]
        self.has_variable_numbers = dynamo_compat.trace_ties_numbers_to_sizes(used)
        if not self.why_refused:
            fuse(module, at_any_size=True)
        self.fused = module
        self.result_count = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
        self.side_results: set[int] = set()  # The results at these places only go into a KV cache.

    @cached_property
    def lowered(self) -> "Lowered":
        from imbrex._graph.compile_graph import copy_of, lower

        return lower(copy_of(self.fused), at_any_size=True)

    @cached_property
    def planner(self) -> "Planner":
        from imbrex._graph.plan.planner import Planner

        return Planner(self.name, self.side_results)

    @cached_property
    def run(self) -> Callable[..., Any]:
        return self.planner.plan_in_segments(self.lowered)
