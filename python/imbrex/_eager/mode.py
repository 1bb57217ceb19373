"""The mode under which stock PyTorch's calls go to imbrex kernels."""

import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from imbrex._eager.lazy_logits import LazyLogits
from imbrex._ops.routes import ROUTES


def _without_override_check(function: Any) -> Callable[..., Any]:
    """The same code, but it does not hand itself to a mode, which therefore sees the calls that it makes."""
    names = {**function.__globals__, "has_torch_function": lambda tensors: False}
    twin = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


# Stock functions that are written in Python, in terms of the calls that have routes.
OPENED: dict[Any, Callable[..., Any]] = {
    F.multi_head_attention_forward: _without_override_check(F.multi_head_attention_forward)
}


def region() -> tuple[object, bool]:
    """Changes on entering a checkpoint: one kind sets hooks on saved tensors, the other is an autograd.Function."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0], torch._C._is_fwd_grad_enabled()


class RoutingMode(TorchFunctionMode):
    """Sends the calls of ROUTES to imbrex kernels.

    A checkpointed function is run again in the backward pass, where this mode is on only inside optimised
    modules. Both runs must save the same tensors and draw the same masks, so what such a function calls
    outside those modules is left to stock.
    """

    def __init__(self, region: object = None) -> None:
        super().__init__()
        self.region = region  # in which the innermost optimised module was entered

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        route = ROUTES.get(func)
        if route is not None and LazyLogits not in types:
            repeatable = torch.compiler.is_dynamo_compiling() or self.region == region()
            refusal = (
                "" if repeatable else "it is in a checkpointed function or an autograd.Function, outside any module"
            )
            return route.take(func, args, kwargs, refusal)
        if func in OPENED and not torch.compiler.is_dynamo_compiling() and all(kind is torch.Tensor for kind in types):
            with self:
                return OPENED[func](*args, **kwargs)
        return func(*args, **kwargs)
