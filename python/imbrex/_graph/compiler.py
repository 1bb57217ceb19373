"""Runs the blocks of one class through their graphs, and traces a call that none of those fits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from imbrex import _torch_compat as compat
from imbrex._eager.mode import RoutingMode, suspension
from imbrex._eager.options import ModelState
from imbrex._eager.scope import of_thread
from imbrex._graph.block_call import BlockCall, BlockGraph
from imbrex._graph.dynamo import NotTraced, Trace, Tracer
from imbrex._graph.failures import FAILURES, is_of_graph
from imbrex._graph.kv_cache import READS_CACHE, Filling, call_with_stand_in, find_filling, side_results_of
from imbrex._graph.shortcuts import shortcuts_of
from imbrex._runtime import precision
from imbrex._runtime.calls import tensors_in
from imbrex._runtime.modes import unwatched
from imbrex._runtime.native import native
from imbrex._runtime.steps import Step, popping, setting
from imbrex._runtime.target import is_unusual_host

_MOST_GRAPHS_FOR_LIKE_CALLS = 3
_MOST_TRACES_OF_WHOLE = 4
_NO_TRACE = object()

ONLY_WHEN_ASKED = "only compile=True traces it on this device"

ChangingAxes = Callable[[], Sequence[tuple[Tensor, int]]]


class Untraced(Exception):
    """Says why a call has to run untraced. It has left no mark."""

    def __init__(self, reason: str, on_success: Callable[[], None] | None = None) -> None:
        self.reason = reason
        self.on_success = on_success  # The untraced call may fail too. If it does not, this is called.


def _call_forward(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    return block.forward(*args, **kwargs)


def _with_no_dispatch_mode() -> list[Step]:
    steps: list[Step] = []
    for mode in [*map(compat.dispatch_mode_at, range(compat.dispatch_mode_count()))][::-1]:
        steps += [(partial(compat.pop_dispatch_mode, None), partial(compat.push_dispatch_mode, mode))]
    return steps


def _with_no_mode() -> list[Step]:
    """Takes our modes away, since Dynamo would trace them too, and would run no graph under a dispatch mode."""
    return suspension() + _with_no_dispatch_mode() if compat.dispatch_mode_count() else suspension()


def is_on_usual_cpu(args: Any, kwargs: dict[str, Any]) -> bool:
    """Says whether plans can run a call, and so pay for tracing it."""
    first = args[:1] if args and type(args[0]) is Tensor else tensors_in((args, kwargs))[:1]
    with compat.without_overrides():
        return bool(first) and first[0].is_cpu and not first[0].is_nested and not is_unusual_host()


class BlockCompiler:
    """Serves the blocks of one class in one model. If it `is_whole`, it serves the model itself."""

    def __init__(self, name: str, model: ModelState, is_whole: bool = False) -> None:
        self._name, self._model, self._is_whole = name, model, is_whole
        self._traces_left = _MOST_TRACES_OF_WHOLE if is_whole else None
        self._tracers: dict[object, Tracer[BlockGraph]] = {}  # There is one for each precision.
        self._latest_notes: defaultdict[int, dict[str, Any]] = defaultdict(lambda: {"trace": None})
        self._traces_by_signature: Counter[object] = Counter()
        self._failures: dict[object, str] = {}  # They go by the signature without its tensors.

    def run(self, call: BlockCall, filling: Filling | None, changing_axes: ChangingAxes, is_asked: bool) -> Any:
        """Returns the block's result, or raises Untraced. `is_asked` says whether an option has asked for tracing."""
        if filling is None:
            arguments = {"function": _call_forward, "arguments": (call.block, call.args, call.kwargs)}
        elif call.is_in_function:
            raise Untraced("it fills a KV cache inside a reentrant checkpoint")
        else:
            arguments = {"function": call_with_stand_in, "arguments": filling.arguments}
            generator = torch.get_rng_state()
        result = self.run_traced(call, arguments, changing_axes, is_asked)
        is_right, uses = True, None
        if filling is not None:
            result, uses = result
            is_right = self._fill(filling, uses)
        for listener in call.on_return:
            listener(result)
        if not is_right:
            torch.set_rng_state(generator)
            raise Untraced(READS_CACHE)
        if call.may_be_repeated:
            values, kv_cache = (call.args, call.kwargs), None if filling is None else filling.cache
            with compat.without_overrides():
                shortcuts_of(self._model).offer(call, values, kv_cache, (result, uses), self._follow)
        return result

    def _follow(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(filling := find_filling(block, args, kwargs), str):
            return NotImplemented
        repeated = self._model.shortcuts.repeat(block, (args, kwargs), None if filling is None else filling.cache)
        is_right = repeated is not None and (filling is None or filling.apply(repeated[1]))
        return repeated[0] if is_right else NotImplemented

    def run_traced(
        self, call: BlockCall, arguments: dict[str, Any], changing_axes: ChangingAxes, is_asked: bool
    ) -> Any:
        """Does what `arguments["function"]` does, through a graph that is traced now if none fits."""
        call.traced_arguments = arguments
        # This is `current_precision` without its question to Dynamo, which never traces this code.
        ours = precision.of_thread.of_module or precision.precision_of_caller()
        precisions = ours, compat.fp32_precision_of("mkldnn", "matmul")
        if (tracer := self._tracers.get(precisions)) is None:
            tracer = self._tracers[precisions] = Tracer(partial(BlockGraph, self._name))
        result = native.call_between(_with_no_mode(), self._run_known, (tracer, call, arguments), {})
        if result is _NO_TRACE:
            call.notes["trace"] = self._trace(tracer, call, arguments, changing_axes, is_asked)
            result = native.call_between(_with_no_mode(), self._run_known, (tracer, call, arguments), {})
        if result is _NO_TRACE:
            raise Untraced("it changes what Dynamo's guards look at")
        return result

    def _run_known(self, tracer: Tracer[BlockGraph], call: BlockCall, arguments: dict[str, Any]) -> Any:
        """A recomputation prefers the trace of its forward pass, and any other call the block's latest one."""
        notes = call.notes if "trace" in call.notes else self._latest_notes[id(call.block)]
        if (trace := tracer.find(arguments, first=notes["trace"])) is None:
            return _NO_TRACE
        if trace.graph.why_refused:
            raise Untraced(trace.graph.why_refused)
        call.notes["trace"] = notes["trace"] = trace
        try:
            return trace.run(partial(call.run_graph, trace.graph), arguments)
        except FAILURES as error:
            if not is_of_graph(error):
                raise
        raise Untraced("its graph raised an error, which the block may catch")

    @staticmethod
    def _fill(filling: Filling, uses: Any) -> bool:
        """Writes to the real cache. Padding's tracker has to see that, but the routing mode would only slow it down."""
        top = compat.mode_at(0) if compat.mode_count() == 1 else None
        return bool(native.call_between([popping(top)] if type(top) is RoutingMode else [], filling.apply, (uses,), {}))

    def _trace(
        self,
        tracer: Tracer[BlockGraph],
        call: BlockCall,
        arguments: dict[str, Any],
        changing_axes: ChangingAxes,
        is_asked: bool,
    ) -> Trace:
        """Traces a call, and tries the new graph out beside the block."""
        values = *call.args, *call.kwargs.values()
        state = call.block.training, torch.is_grad_enabled(), compat.is_any_autocast_enabled()
        with compat.without_overrides():
            tensors = [x for x in tensors_in(arguments["arguments"]) if type(x) is Tensor]
            kind = *state, torch.is_inference_mode_enabled(), *map(type, values), *(x.dtype for x in tensors)
            signature = kind, *((x.shape, x.requires_grad) for x in tensors)
        if reason := self._failures.get(kind) or self._why_not_traceable(call, is_asked):
            raise Untraced(reason)
        if self._traces_left is not None:
            self._traces_left -= 1
        try:
            with compat.without_overrides():
                changing = changing_axes()
            trace, inputs = native.call_between(_with_no_mode(), tracer.trace, (arguments, changing), {})
        except NotTraced as error:  # Tracing also fails on a call that is simply wrong.
            raise Untraced(str(error), partial(self._give_up, call.block, kind, str(error), is_asked)) from None

        graph = trace.graph
        graph.why_refused = graph.why_refused or self._try_out(trace, arguments, inputs)
        tracer.keep(trace)
        self._traces_by_signature[signature] += 1
        if self._traces_by_signature[signature] >= _MOST_GRAPHS_FOR_LIKE_CALLS:
            self._give_up(call.block, kind, graph.why_refused or "each layer needs a graph of its own", is_asked)
        elif graph.why_refused and self._is_whole:
            self._give_up(call.block, kind, graph.why_refused, is_asked)
        elif graph.why_refused and is_asked:
            self._warn(call.block, graph.why_refused)
        return trace  # type: ignore[no-any-return]

    def _try_out(self, trace: Trace, arguments: dict[str, Any], inputs: Sequence[Any]) -> str:
        """Returns why a new graph must not be used, or ""."""
        from imbrex._graph.faithful import why_unfaithful

        graph = trace.graph
        if arguments["function"] is call_with_stand_in:
            if graph.writes_inputs:  # It would have to run again if the real cache answered otherwise.
                return "it has a KV cache, and changes its input or a buffer in place"
            graph.side_results = side_results_of(partial(trace.run, arguments=arguments), graph.result_count)

        def traced() -> Any:
            return native.call_between(_with_no_mode(), trace.run, (graph.run, arguments), {})

        untraced = partial(arguments["function"], *arguments["arguments"])
        steps = [*unwatched(), *_with_no_dispatch_mode()]  # The trial is no read of skipped rows.
        steps.append(setting(of_thread, "took_matmul", False))  # Nor does it show that the model needs the mode.
        reason: str = native.call_between(steps, why_unfaithful, (traced, untraced, inputs, graph.fused), {})
        return reason or (graph.planner.why_no_plans() if self._is_whole else "")  # Its blocks' plans are then faster.

    def _why_not_traceable(self, call: BlockCall, is_asked: bool) -> str:
        if not is_asked and not is_on_usual_cpu(call.args, call.kwargs):
            return ONLY_WHEN_ASKED
        if self._traces_left == 0:
            return "it has been traced too often"
        for value in (*call.args, *call.kwargs.values()):
            if type(value) not in (Tensor, nn.Parameter) and hasattr(value, "__torch_function__"):
                return f"it is given a {type(value).__name__}"
        with compat.without_overrides():
            if any(tensor.is_nested or tensor.is_meta for tensor in tensors_in((call.args, call.kwargs))):
                return "it is given a nested tensor, or one with no values"
        return "it has lazy parameters" if any(map(is_lazy, call.block.parameters())) else ""

    def _give_up(self, block: nn.Module, kind: object, reason: str, is_asked: bool) -> None:
        self._failures[kind] = reason
        if is_asked:
            self._warn(block, reason)

    def _warn(self, block: nn.Module, reason: str) -> None:
        if block.training:
            message = f"{self._name} runs untraced, so compile and skip_padding have no effect on it"
            self._model.warn_once(f"{message}: {reason}")
