"""Compiles a model's repeated blocks, so that one graph serves every layer and checkpointing stays outside it."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._eager.mode import setting, suspension
from imbrex._eager.module_call import with_forward
from imbrex._eager.options import Changes, Options, implied_options, mark, options_of
from imbrex._eager.packed_tokens import forward_without_padding
from imbrex._eager.padding import padding_of
from imbrex._ops.packing import of_block
from imbrex._runtime import counters
from imbrex._runtime.native import native
from imbrex._runtime.structure import repeated_blocks

_MOST_GRAPHS = 24  # for one kind of block: training and evaluation, fixed and changing lengths, with and without a mask
_MOST_GRAPHS_FOR_LIKE_CALLS = 3
_numbers = itertools.count()


def mark_blocks(model: nn.Module, is_implied: bool = False) -> bool:
    """Returns whether there were any."""
    compilers: defaultdict[type, BlockCompiler] = defaultdict(BlockCompiler)
    blocks = list(repeated_blocks(model))
    for block in blocks:
        options = options_of(block) or (implied_options() if is_implied else Options())
        if options.compiler is None:
            mark(block, replace(options, compiler=compilers[type(block)]))
    return bool(blocks)


def _run_forward(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    return block.forward(*args, **kwargs)


def _signature(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[object, ...]:
    values = *args, *kwargs.values()
    kinds = [(v.shape, v.dtype, v.requires_grad) if isinstance(v, Tensor) else type(v) for v in values]
    return block.training, torch.is_grad_enabled(), compat.is_any_autocast_enabled(), *kinds


def _first_lines(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return ": ".join(line.removeprefix("Explanation: ") for line in lines[:2])[:300]


class BlockCompiler:
    """Calls the blocks of one class. A call that was once compiled always is, so a recomputation repeats its graph."""

    def __init__(self) -> None:
        self._compiled: Callable[..., Any] | None = None
        self._graphs = 0
        self._graphs_by_signature: Counter[object] = Counter()
        self._calls: set[tuple[int, object]] = set()  # that have been compiled
        self._failures: dict[object, str] = {}  # by the signature without its tensors
        self._is_mixed: dict[int, tuple[int, bool]] = {}  # of each block, with the count of changes to options

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCompiler, ()  # a copy traces its own

    def _compile(self) -> Callable[..., Any]:
        from imbrex._compile.backend import compile_graph  # it imports FX's shapes, which takes seconds

        def imbrex(graph: Any, inputs: Any) -> Callable[..., Any]:
            self._graphs += 1
            return compile_graph(graph, is_block=True)

        compat.prefer_oldest_graph()
        # Dynamo keeps graphs with the code, and the sizes that have changed with its name.
        code = _run_forward.__code__.replace(co_name=f"run_block_{next(_numbers)}")
        return torch.compile(FunctionType(code, globals()), backend=imbrex, fullgraph=True)

    @compat.never_compiled(nor_callees=False)
    def __call__(self, block: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return with_forward(block, partial(self._forward, block), call, args, kwargs)

    @compat.outside_dynamo
    def _forward(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        reason, result, padding = self._why_not_now(block), None, padding_of(block, args, kwargs)
        if not reason:
            steps = [*suspension(), setting(of_block, "padding", padding)]
            reason, result = native.call_between(steps, self._try_compiled, (block, args, kwargs), {})
        if not reason:
            return result
        counters.record_note(f"{type(block).__name__} was not compiled: {reason}")
        outputs = forward_without_padding(block, padding, args, kwargs)
        if result is not None:  # only now, since tracing also fails on a call that is simply wrong
            self._give_up(block, result, reason)
        return outputs

    def _why_not_now(self, block: nn.Module) -> str:
        if compat.is_transforming() or compat.is_jit_tracing() or compat.dispatch_mode_count() > 0:
            return "a transform, a tracer or a dispatch mode is active"
        count, is_mixed = self._is_mixed.get(id(block), (-1, False))
        if count != Changes.count:
            is_mixed = len({options.precision for options in map(options_of, block.modules()) if options}) > 1
            self._is_mixed[id(block)] = Changes.count, is_mixed
        return "its submodules have precisions of their own" if is_mixed else ""

    def _try_compiled(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[str, Any]:
        """Gives "" and the result, or a reason and, if tracing has just failed, the kind of call."""
        signature = _signature(block, args, kwargs)
        call, kind = (id(block), signature), (*signature[:3], *(k for k in signature[3:] if isinstance(k, type)))
        if kind in self._failures and call not in self._calls:
            return self._failures[kind], None
        self._compiled, graphs = self._compiled or self._compile(), self._graphs
        undo_settings = compat.block_settings(_MOST_GRAPHS)()
        try:
            result = self._compiled(block, args, kwargs)
        except compat.tracing_errors() as error:  # nothing has run
            return _first_lines(error), kind
        finally:
            undo_settings()
        self._calls.add(call)
        self._graphs_by_signature[signature] += self._graphs - graphs
        if self._graphs_by_signature[signature] >= _MOST_GRAPHS_FOR_LIKE_CALLS and self._graphs > graphs:
            self._give_up(block, kind, "each layer needs a graph of its own, as with a cache of keys and values")
        return "", result

    def _give_up(self, block: nn.Module, kind: object, reason: str) -> None:
        self._failures[kind] = reason
        if block.training and (options := options_of(block)) is not None:
            options.warn_once(f"compile=True leaves {type(block).__name__} unfused: {reason}")
