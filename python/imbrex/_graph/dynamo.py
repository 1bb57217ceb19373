"""Has Dynamo trace a function, and then runs what it made without going through `torch.compile`.

For each trace, Dynamo leaves guards, and bytecode that gathers a graph's inputs, calls the graph and builds the result.
`torch.compile` reaches those through wrappers that cost more than a small block's kernels. So it is used only to trace.
After that, the guards are asked directly, and the bytecode is run as an ordinary function.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import GraphModule

from imbrex import _dynamo_compat as dynamo_compat
from imbrex import _torch_compat as compat
from imbrex._graph.kv_cache import UNUSUAL_USE

MOST_TRACES = 24  # A block is traced for training and for evaluation, with and without a mask, and for a size of 1.

_Graph = TypeVar("_Graph")
_numbers = itertools.count()


class NotTraced(Exception):
    """Says why Dynamo has made no graph. None of the function has run."""


class _Traced(Exception):
    """Takes control back from Dynamo just before a graph would run."""

    def __init__(self, graph: Any, inputs: Sequence[Any]) -> None:
        self.graph, self.inputs = graph, inputs


Guarded = list[tuple[bool, Any]]  # Each object that guards read comes after whether the arguments lead to it.


class Trace:
    def __init__(self, graph: Any, entry: Any, names: dict[str, Any]) -> None:
        self.graph, self.code, self._names = graph, entry.code, dynamo_compat.with_cheap_sizes(names)
        self._name_of_graph = dynamo_compat.graph_name_in(entry.code)
        self._guards, self._globals = entry.guard_manager, names

    @cached_property
    def _sources(self) -> dict[str, CodeType]:
        """Leaves out those such as `dict(type(x).__dict__)`, which would only make a copy."""
        sources = set(dynamo_compat.guarded_sources(self._guards.root)) - {"", "G"}
        copies = {source for source in sources if source.startswith("dict(") and source.endswith("__dict__)")}
        return {source: compile(source, "<guard>", "eval") for source in sources - copies}

    def guarded(self, arguments: dict[str, Any]) -> Guarded | None:
        """Returns what the guards read in this call, or None if this Dynamo does not show that."""
        try:
            names = {**self._guards.closure_vars, "L": arguments, "G": self._globals}
            return [(source.startswith("L["), eval(code, names)) for source, code in self._sources.items()]
        except (AttributeError, LookupError, NameError, SyntaxError, TypeError):
            return None

    def run(self, run_graph: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Does what the function would do, with `run_graph` for all of its work on tensors."""
        return FunctionType(self.code, {**self._names, self._name_of_graph: run_graph})(**arguments)


class NewTrace(NamedTuple):
    trace: Trace
    inputs: Sequence[Any]  # Its graph would have been called with these.


def _call_traced(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise NotTraced("Dynamo is switched off")
    torch.empty(0, device="cpu")  # Dynamo would run a function that has no operator, and never ask the back end.
    return function(*arguments)


def _first_lines(error: Exception) -> str:
    lines = [line.strip() for line in str(getattr(error, "inner_exception", error)).splitlines() if line.strip()]
    return ": ".join(line.removeprefix("Explanation: ") for line in lines[:2])[:300]


@contextmanager
def _marked_as_changing(axes: Sequence[tuple[Tensor, int]]) -> Iterator[None]:
    """Dynamo reads such marks from attributes, which must not stay on the caller's tensors."""
    before = [(vars(tensor), dict(vars(tensor))) for tensor, _ in axes]
    try:
        for tensor, axis in axes:
            dynamo_compat.mark_as_changing(tensor, axis)
        yield
    finally:
        for attributes, old in before:
            attributes.clear()
            attributes.update(old)


def _with_variable_indices() -> AbstractContextManager[Any]:
    """Lets one graph serve layers that write `cache.layers[self.layer_idx]`. Dynamo would fix a subscript's value."""
    return nullcontext() if torch.is_grad_enabled() else dynamo_compat.with_variable_numbers(r".*\.layer_idx$")


class Tracer(Generic[_Graph]):
    """Keeps the traces of like calls. `new_graph` is given each of Dynamo's graphs, with the inputs that it had."""

    def __init__(self, new_graph: Callable[[GraphModule, Sequence[Any]], _Graph]) -> None:
        def imbrex(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            module.graph.erase_node(module.graph.find_nodes(op="call_function", target=torch.empty)[0])
            graph = new_graph(module, inputs)

            def stop(*inputs: Any) -> Any:
                raise _Traced(graph, inputs)

            return stop

        # Dynamo keeps its traces with the code, and the sizes that have changed with the code's name.
        self._code = _call_traced.__code__.replace(co_name=f"run_block_{next(_numbers)}")
        self._names = dict(globals())
        self._compiled = torch.compile(FunctionType(self._code, self._names), backend=imbrex, fullgraph=True)
        self._traces: dict[int, Trace] = {}  # They go by the identity of their code.

    def find(self, arguments: dict[str, Any], first: Trace | None = None) -> Trace | None:
        """Returns a kept trace whose guards hold. `arguments` has the keys "function" and "arguments"."""
        entries = dynamo_compat.dynamo_entries(self._code)
        for entry in entries if first is not None else ():
            if entry.code is first.code and entry.guard_manager.root.check(arguments):  # type: ignore[union-attr]
                return first
        for entry in entries:
            if (key := id(entry.code)) in self._traces and entry.guard_manager.root.check(arguments):
                return self._traces[key]
        return None

    @compat.outside_dynamo
    def trace(self, arguments: dict[str, Any], changing: Sequence[tuple[Tensor, int]]) -> NewTrace:
        """Traces the call, for any size along the `changing` axes. Raises NotTraced if it cannot."""
        try:
            with (
                dynamo_compat.like_eager(),
                dynamo_compat.block_settings(MOST_TRACES),
                _with_variable_indices(),
                dynamo_compat.unreported(),
                _marked_as_changing(changing),
            ):
                self._compiled(**arguments)
        except _Traced as traced:
            graph, inputs = traced.graph, traced.inputs
        except Exception as error:  # The function has not run, so an untraced call will raise whatever is its own.
            raise NotTraced(UNUSUAL_USE if UNUSUAL_USE in str(error) else _first_lines(error)) from None
        for entry in dynamo_compat.dynamo_entries(self._code):
            if entry.code and id(entry.code) not in self._traces and entry.guard_manager.root.check(arguments):
                return NewTrace(Trace(graph, entry, self._names), inputs)
        raise NotTraced("Dynamo's guards do not hold for the call that it has just traced")

    def keep(self, trace: Trace) -> None:
        self._traces[id(trace.code)] = trace
