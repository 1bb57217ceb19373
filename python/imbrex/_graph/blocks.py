"""Traces a model's repeated blocks, so that one graph serves every layer and checkpointing stays outside it."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._eager.mode import suspension
from imbrex._eager.module_call import Call, with_forward
from imbrex._eager.options import Changes, ModelState, Options, implied_options, mark, options_of
from imbrex._eager.replay import notes_on_call
from imbrex._graph.block_call import BlockCall, BlockGraph, NotTrusted, of_thread
from imbrex._graph.structure import repeated_blocks
from imbrex._runtime import counters
from imbrex._runtime.modes import callers_modes, has_callers_dispatch_mode
from imbrex._runtime.native import native
from imbrex._runtime.precision import current_precision
from imbrex._runtime.steps import setting

_MOST_GRAPHS = 24  # for one kind of block: training and evaluation, fixed and changing lengths, with and without a mask
_MOST_GRAPHS_FOR_LIKE_CALLS = 3
_numbers = itertools.count()


def mark_blocks(model: nn.Module, is_implied: bool = False, or_itself: bool = False) -> bool:
    """Marks the blocks to be traced, and returns whether there were any."""
    blocks, shared = set(repeated_blocks(model)) or ({model} if or_itself else set()), ModelState()
    for block in blocks:
        options = options_of(block) or replace(implied_options() if is_implied else Options(), model=shared)
        if not options.is_traced:
            mark(block, replace(options, is_traced=True, holds_traced=True))
    for module in () if is_implied else model.modules():
        if (above := options_of(module)) is not None and not blocks.isdisjoint(module.modules()):
            mark(module, replace(above, holds_traced=True))
    return bool(blocks)


def tracing(module: nn.Module, options: Options, call: Call, is_compiling: bool) -> Call:
    """Returns the call of a module. That of a block now runs its graph, between the block's hooks."""
    if not options.is_traced:
        return call
    if (compiler := options.model.compilers.get(type(module))) is None:
        compiler = options.model.compilers[type(module)] = BlockCompiler(options.model)
    return partial(_call_traced, compiler, module, call)


@compat.never_compiled(nor_callees=False)
def _call_traced(compiler: "BlockCompiler", block: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    return with_forward(block, partial(compiler.forward, block), call, args, kwargs)


def _run_forward(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    return block.forward(*args, **kwargs)


def _signature(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[object, ...]:
    values = *args, *kwargs.values()
    kinds = [(v.shape, v.dtype, v.requires_grad) if type(v) is Tensor else type(v) for v in values]
    return block.training, torch.is_grad_enabled(), compat.is_any_autocast_enabled(), *kinds


def _first_lines(error: Exception) -> str:
    lines = [line.strip() for line in str(getattr(error, "inner_exception", error)).splitlines() if line.strip()]
    return ": ".join(line.removeprefix("Explanation: ") for line in lines[:2])[:300]


class BlockCompiler:
    """Calls the blocks of one class through their graphs, where those can be trusted."""

    def __init__(self, model: ModelState) -> None:
        self.model = model
        self._compiled: dict[object, Callable[..., Any]] = {}  # There is one for each precision.
        self._graphs = 0
        self._graphs_by_signature: Counter[object] = Counter()
        self._calls: set[tuple[int, object]] = set()  # These have run as graphs.
        self._failures: dict[object, str] = {}  # They go by the signature without its tensors.
        self._is_mixed: dict[int, tuple[int, bool]] = {}  # Each block's answer has the count of changes to options.

    @compat.outside_dynamo
    def forward(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a block. A recomputation takes the path of its forward pass, whatever has changed since."""
        call = BlockCall(block, args, kwargs, notes_on_call(block))
        if "why_untraced" not in call.notes:
            call.notes["why_untraced"] = self._why_not_now(block, args, kwargs)
        reason, failed_kind = call.notes["why_untraced"], None
        if not reason:
            reason, result = self._try_traced(call)
            if not reason:
                for listener in call.on_return:
                    listener(result)
                return result
            call.notes["why_untraced"], failed_kind = reason, result
        counters.record_note(f"{type(call.block).__name__} was not compiled: {reason}")
        outputs = call.run_untraced()
        if failed_kind is not None:  # This comes last, since tracing also fails on a call that is simply wrong.
            self._give_up(call.block, failed_kind, reason)
        return outputs

    def _why_not_now(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> str:
        if compat.block_settings(_MOST_GRAPHS) is None:
            return "this release of PyTorch lacks settings of Dynamo's that tracing needs"
        if compat.is_transforming() or compat.is_jit_tracing() or has_callers_dispatch_mode() or callers_modes():
            return "a transform, a tracer or a mode is active"
        if compat.has_global_hooks():
            return "there are global hooks on modules"
        for value in (*args, *kwargs.values()):
            if type(value) not in (Tensor, nn.Parameter) and hasattr(value, "__torch_function__"):
                return f"it is given a {type(value).__name__}"
        count, is_mixed = self._is_mixed.get(id(block), (-1, False))
        if count != Changes.count:
            is_mixed = len({options.precision for options in map(options_of, block.modules()) if options}) > 1
            self._is_mixed[id(block)] = Changes.count, is_mixed
        return "its submodules have precisions of their own" if is_mixed else ""

    def _new_function(self) -> Callable[..., Any]:
        def imbrex(module: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
            self._graphs += 1
            return BlockGraph(module, inputs).__call__

        # Dynamo keeps graphs with the code, and the sizes that have changed with its name.
        code = _run_forward.__code__.replace(co_name=f"run_block_{next(_numbers)}")
        return torch.compile(FunctionType(code, globals()), backend=imbrex, fullgraph=True)

    def _run_graph(self, call: BlockCall) -> Any:
        precisions = current_precision(), compat.fp32_precision_of("mkldnn", "matmul")
        set_up = compat.block_settings(_MOST_GRAPHS)
        assert set_up is not None
        if precisions not in self._compiled:
            self._compiled[precisions] = self._new_function()
        steps, undo_settings = [*suspension(), setting(of_thread, "call", call)], set_up()
        try:
            return native.call_between(steps, self._compiled[precisions], (call.block, call.args, call.kwargs), {})
        finally:
            undo_settings()

    def _run_trusted_graph(self, call: BlockCall) -> Any:
        try:
            return self._run_graph(call)
        except NotTrusted as doubt:
            if doubt.graph.why_refused:
                raise
            graph, inputs = doubt.graph, doubt.inputs
        trial = call.for_trial()
        graph.try_out(partial(self._run_graph, trial), trial.run_untraced, inputs)
        return self._run_graph(call)

    def _try_traced(self, call: BlockCall) -> tuple[str, Any]:
        """Gives "" and the result, or a reason and, if tracing has just failed, the kind of call."""
        with compat.without_overrides():
            signature = _signature(call.block, call.args, call.kwargs)
        key, kind = (id(call.block), signature), (*signature[:3], *(k for k in signature[3:] if isinstance(k, type)))
        if kind in self._failures and key not in self._calls:
            return self._failures[kind], None
        graphs = self._graphs
        try:
            # Dynamo would run no graph under a dispatch mode. This one is ours, or has come since the forward pass.
            with compat.without_dispatch_modes() if compat.dispatch_mode_count() else nullcontext():
                result = self._run_trusted_graph(call)
        except NotTrusted as doubt:  # Nothing has run, here or in the next case.
            self._calls.discard(key)
            self._warn(call.block, doubt.graph.why_refused)
            self._count_graphs(call.block, signature, kind, self._graphs - graphs, doubt.graph.why_refused)
            return doubt.graph.why_refused, None
        except compat.tracing_errors() as error:
            return _first_lines(error), kind
        self._calls.add(key)
        self._count_graphs(call.block, signature, kind, self._graphs - graphs, "each layer needs a graph of its own")
        return "", result

    def _count_graphs(self, block: nn.Module, signature: object, kind: object, new: int, reason: str) -> None:
        self._graphs_by_signature[signature] += new
        if new and self._graphs_by_signature[signature] >= _MOST_GRAPHS_FOR_LIKE_CALLS:
            self._give_up(block, kind, reason)

    def _give_up(self, block: nn.Module, kind: object, reason: str) -> None:
        self._failures[kind] = reason
        self._warn(block, reason)

    def _warn(self, block: nn.Module, reason: str) -> None:
        if block.training:
            message = f"{type(block).__name__} runs untraced, so compile and skip_padding have no effect on it"
            self.model.warn_once(f"{message}: {reason}")
