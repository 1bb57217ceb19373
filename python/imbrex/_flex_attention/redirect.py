"""Lets an optimised model's calls of stock's `flex_attention` reach ours.

Unlike stock's other functions, it does not offer itself to a mode, and callers hold it by name or compiled. So the
function gets a new body, which calls a copy of the old one unless an optimised module is running on the CPU.
"""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from imbrex import _torch_compat as compat
from imbrex._eager.scope import of_thread

_MODULE = "torch.nn.attention.flex_attention"


def _body(  # type: ignore[no-untyped-def]
    query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, *, return_aux
):
    """Replaces the body of stock's function, and so runs with stock's globals and defaults."""
    chosen = _imbrex_choose(query, key, value)  # type: ignore[name-defined]  # noqa: F821
    return chosen(
        query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, return_aux=return_aux
    )


@compat.constant_when_traced
def _is_covered() -> bool:
    """Says whether an optimised module is running.

    A trace may take this as a constant, since its graph is guarded by the stack of modes, which changes with it.
    """
    return of_thread.scope is not None and of_thread.scope.covers_call()


def _parameters(function: Any) -> tuple[str, ...]:
    code = function.__code__
    return (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars)


def redirect_stock(replacement: Callable[..., Any]) -> None:
    """Gives stock's function its new body, if its module is loaded. Importing that here would take seconds."""
    module = sys.modules.get(_MODULE)
    if module is None or "_imbrex_choose" in vars(module) or not hasattr(module, "flex_attention"):
        return
    function = module.flex_attention
    stock = FunctionType(
        function.__code__, vars(module), function.__name__, function.__defaults__, function.__closure__
    )
    ours = compat.outside_dynamo(replacement)

    def choose(*tensors: Any) -> Any:
        # When it is compiled for inference, stock's is a fused kernel, and the graph may have to stay whole.
        is_stocks = torch.compiler.is_dynamo_compiling() and not any(t.requires_grad for t in tensors)
        return ours if not is_stocks and tensors[0].is_cpu and _is_covered() else stock

    vars(module)["_imbrex_choose"] = choose
    if _parameters(function) == _parameters(_body):
        function.__code__ = _body.__code__
