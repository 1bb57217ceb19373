"""Gives the calls that no rule took the same treatment as `optimize` does, decided once."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import checkpoint, noop_context_fn

from imbrex._dispatch.routes import ROUTES, Route, is_never_below
from imbrex._eager.mode import OPENED, new_mode
from imbrex._eager.scope import Scope, of_thread
from imbrex._graph.rules.layouts import is_private
from imbrex._graph.rules.nodes import example, function_of, is_tensor
from imbrex._ops.attention import try_unedited_attention
from imbrex._runtime import precision
from imbrex._runtime.modes import active_recorder
from imbrex._runtime.native import native
from imbrex._runtime.steps import setting
from imbrex._runtime.target import is_gpu

_CONTEXTS = "_checkpoint_context_fn"
_OPERATORS: dict[Any, Any] = {operator.add: torch.add, operator.mul: torch.mul, operator.matmul: torch.matmul}
_OPERATORS[operator.getitem] = Tensor.__getitem__


def _routed(route: Route, stock: Callable[..., Any], swaps: bool) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        if route.applies is not None and not route.applies(*args, **options):
            return stock(*args, **options)
        return route.run(stock, args[::-1] if swaps else args, options)

    call.__name__ = f"routed_{route.name}"
    return call


def _opened(stock: Callable[..., Any]) -> Callable[..., Any]:
    def opened(*args: Any, **options: Any) -> Any:
        steps = [setting(of_thread, "scope", Scope.here(opened.__code__)), *new_mode()[1]]
        return native.call_between(steps, stock, args, options)

    return opened


def has_plain_checkpoint(part: GraphModule) -> bool:
    return bool(part.meta.get(_CONTEXTS, noop_context_fn) is noop_context_fn)


def checkpointed(block: GraphModule, *args: Any, **ignored: Any) -> Any:
    """Dynamo's own node leaves it to a compiler to draw the same dropout masks again."""
    contexts, name = block.meta.get(_CONTEXTS, noop_context_fn), precision.current_precision()

    recorder, draws = active_recorder(), list[Any]()

    def run(*args: Any) -> Any:
        if recorder is not None and draws:
            recorder.draw_again(*draws)
        return native.call_between([setting(precision.of_thread, "of_module", name)], block.forward, args, {})

    start = recorder and recorder.draws_so_far()
    outputs = checkpoint(run, *args, use_reentrant=False, context_fn=contexts)
    if recorder is not None:
        recorder.keep(args)
        draws += [start, recorder.draws_so_far()]
    return outputs


def is_checkpoint(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "tag_activation_checkpoint"


def _stock_call(node: Node) -> Any:
    is_stock = node.op == "call_function" or (node.op == "call_method" and is_tensor(node.args[0]))
    return function_of(node) if is_stock else None


def _is_known_below(work: Any, least: int) -> bool:
    return bool(statically_known_true(work < least))


def reroute(graph: Graph, at_any_size: bool) -> list[tuple[str, str]]:
    """Returns the name of each call that stays stock's, with the reason. A size that can change counts as large.

    A call in a plan costs no Python, so `at_any_size` takes the small ones on a CPU too.
    """
    left = []
    private = {node for node in graph.nodes if node.target is F.scaled_dot_product_attention and is_private(node)}
    for node in graph.nodes:
        stock, replacement = _stock_call(node), None
        if is_checkpoint(node):
            replacement = checkpointed
        elif stock in OPENED:
            replacement = _opened(stock)
        elif stock is operator.getitem and not all(map(is_tensor, node.args)):
            continue
        elif (route := ROUTES.get(_OPERATORS.get(stock, stock))) and is_tensor(node):
            swaps = stock in _OPERATORS and not is_tensor(node.args[0])  # a number comes first
            args, options = map_arg((node.args[::-1] if swaps else node.args, node.kwargs), example)
            is_free = at_any_size and not is_gpu(example(node).device)
            reason = route.why_stock_is_faster(args, dict(options), is_never_below if is_free else _is_known_below)
            if reason:
                left += [(route.name, reason)] * (route.applies is None)
            else:
                route = route._replace(try_kernel=try_unedited_attention) if node in private else route
                replacement = _routed(route, stock, swaps)
        if replacement is not None:
            node.op, node.target = "call_function", replacement
    return left
