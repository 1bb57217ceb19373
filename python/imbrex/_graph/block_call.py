"""A call of a block, and the graph that Dynamo finds for it. A graph does not run until it has been shown faithful."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn
from torch.fx import GraphModule

from imbrex._eager.scope import is_in_function

if TYPE_CHECKING:
    from imbrex._graph.compile_graph import Lowered


class BlockCall:
    """The arguments of a block's `forward`. `notes` come back in a checkpoint's recomputation of this call."""

    # An option that runs graphs in its own way puts a function here, which takes what `run_graph` does.
    graph_runner: ClassVar[Callable[..., Any] | None] = None

    def __init__(self, block: nn.Module, args: Any, kwargs: dict[str, Any], notes: dict[str, Any]) -> None:
        self.block, self.args, self.kwargs, self.notes = block, args, kwargs, notes
        self.is_trial, self.is_in_function = False, is_in_function()
        self.on_return: list[Callable[[Any], None]] = []  # These are given what the block returns.

    def for_trial(self) -> "BlockCall":
        trial = BlockCall(self.block, self.args, self.kwargs, notes={})
        trial.is_trial = True
        return trial

    def run_untraced(self) -> Any:
        return self.block.forward(*self.args, **self.kwargs)

    def run_graph(self, graph: "BlockGraph", inputs: Sequence[Any]) -> Any:
        """Runs the graph on the tensors and sizes that Dynamo has gathered from the arguments and from the block."""
        runner = None if self.is_trial else BlockCall.graph_runner
        return graph.run(*inputs) if runner is None else runner(self, graph, inputs)


class _OfThread(threading.local):
    call: BlockCall | None = None


of_thread = _OfThread()


class NotTrusted(Exception):
    """Takes control back from Dynamo before a graph runs that was refused, or that has yet to be tried."""

    def __init__(self, graph: "BlockGraph", inputs: Sequence[Any]) -> None:
        self.graph, self.inputs = graph, inputs


class BlockGraph:
    """What our back end gives Dynamo for a block. The modules that it imports late take seconds to load."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        from imbrex._graph.compile_graph import fuse
        from imbrex._graph.faithful import why_not_repeatable

        self.why_refused, self._is_trusted = why_not_repeatable(module, inputs), False
        if not self.why_refused:
            fuse(module)
        self.fused = module

    @cached_property
    def lowered(self) -> "Lowered":
        from imbrex._graph.compile_graph import copy_of, lower

        return lower(copy_of(self.fused))

    @cached_property
    def run(self) -> Callable[..., Any]:
        from imbrex._graph.compile_graph import runner

        return runner(*self.lowered)

    def try_out(self, traced: Callable[[], Any], untraced: Callable[[], Any], inputs: Sequence[Any]) -> None:
        from imbrex._graph.faithful import why_unfaithful

        self._is_trusted, is_faithful = True, False
        try:
            self.why_refused = why_unfaithful(traced, untraced, inputs)
            is_faithful = not self.why_refused
        finally:
            self._is_trusted = is_faithful

    def __call__(self, *inputs: Any) -> Any:
        if not self._is_trusted or of_thread.call is None:
            raise NotTrusted(self, inputs)
        return of_thread.call.run_graph(self, inputs)
