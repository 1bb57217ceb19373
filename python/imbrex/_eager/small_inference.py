"""Runs a small step of inference, such as one of decoding, without paying for the mode on each of its calls.

Such a step makes thousands of calls, and only its matmuls are large enough to gain. So the mode stays off, and each
`nn.Linear` goes straight to our kernel. A module that multiplies in another way, as GPT-2's blocks do with `addmm`,
shows that in its first call, and gets the mode from then on. Traced blocks run their plans as usual.
"""

from collections import UserDict
from collections.abc import Callable
from operator import lt
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import FLOATS, can_bypass_dispatcher
from imbrex._dispatch.routes import ROUTES, is_never_below
from imbrex._dispatch.run import on_cpu
from imbrex._eager.mode import active_mode, new_mode
from imbrex._eager.options import KEY, ModelState, Options
from imbrex._eager.scope import Scope, is_in_function, of_thread
from imbrex._ops.linear import linear, try_linear
from imbrex._ops.matmul import has_few_rows
from imbrex._runtime import counters, precision
from imbrex._runtime.modes import callers_modes
from imbrex._runtime.native import native
from imbrex._runtime.steps import setting
from imbrex._runtime.target import is_unusual_host

_MOST_TOKENS = 32
_FEW_ELEMENTS = 1 << 13
_STOCK_NAMES = vars(nn.modules.linear)  # A `forward` with other globals has been patched.


def is_small(args: Any, kwargs: dict[str, Any]) -> bool:
    """Says whether a call of a module in `eval()` is such a step, or a part of one."""
    if torch.is_grad_enabled() or is_in_function():
        return False
    if of_thread.is_small or of_thread.scope is not None or native.is_forced():
        return of_thread.is_small
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if not tensors and args and isinstance(args[0], dict | UserDict):  # A tokeniser's result is passed as it is.
        tensors = [value for value in args[0].values() if isinstance(value, Tensor)]
    if any(t.dim() == 2 and t.dtype == torch.int64 and t.numel() <= _MOST_TOKENS for t in tensors):
        return all(t.numel() < _FEW_ELEMENTS or not t.is_floating_point() for t in tensors)
    return bool(tensors) and all(t.is_floating_point() and t.numel() < _FEW_ELEMENTS for t in tensors)


def noting_draws(model: ModelState, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Learns whether a model draws random numbers in `eval()`. If so, its masks must be ours in small calls too."""
    before = torch.get_rng_state()
    outputs = call(*args, **kwargs)
    model.draws_in_eval = model.draws_in_eval or not before.equal(torch.get_rng_state())
    return outputs


def call_with_mode_if_needed(
    module: nn.Module, options: Options, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Runs the model, or an untraced block. The mode is on unless that has shown that it has no use for it."""
    model, key = options.model, id(module)
    if model.multiplies_by_itself.get(key) is False and model.draws_in_eval is False and not counters.active:
        return call(*args, **kwargs)

    def learning() -> Any:
        outputs = call(*args, **kwargs)
        model.multiplies_by_itself[key] = model.multiplies_by_itself.get(key) or of_thread.took_matmul
        return outputs

    scope = Scope.here(learning.__code__, takes_any_layer=options.traces_at_once())
    steps = [setting(of_thread, "scope", scope), setting(of_thread, "took_matmul", False)]
    return native.call_between(steps + (new_mode()[1] if active_mode() is None else []), learning, (), {})


def _multiply(input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """Few rows wait for memory, so they are ours even where stock has a matrix unit."""
    args, dtype = (input, weight, bias), input.dtype
    is_uniform = (
        dtype in FLOATS and weight.dtype is dtype and (bias is None or (bias.dtype is dtype and bias.dim() == 1))
    )
    if is_uniform and can_bypass_dispatcher(args) and not (counters.active or compat.is_any_autocast_enabled()):
        name = precision.current_precision() or precision.switch_of("mkldnn")
        fits = weight.dim() == 2 and (bias is None or bias.shape[0] == weight.shape[0])
        if fits and has_few_rows(input) and name not in precision.FP8_FORMATS:  # The route would take twice as long.
            return linear.function(on_cpu(dtype, name), *args)
    is_usual = input.is_cpu and not is_unusual_host()
    if is_usual and has_few_rows(input):
        return try_linear(*args)
    return ROUTES[F.linear].why_stock_is_faster(args, {}, is_never_below if is_usual else lt) or try_linear(*args)


@compat.never_compiled(nor_callees=False)
def call_linear(layer: nn.Linear, /, *args: Any, **kwargs: Any) -> Any:
    """Does what a call of the layer does."""
    attributes = layer.__dict__
    is_plain = (
        len(args) == 1
        and type(args[0]) is Tensor
        and type(layer) is nn.Linear
        and getattr(nn.Linear.forward, "__globals__", None) is _STOCK_NAMES
        and attributes[KEY].precision == precision.of_thread.of_module
        and not (kwargs or "forward" in attributes or torch.is_grad_enabled() or compat.has_hooks(layer))
        and not (compat.dynamo_callback() or (compat.mode_count() and callers_modes()))
    )
    parameters = compat.parameters_of(layer)
    weight, bias = parameters.get("weight"), parameters.get("bias", False)
    if not is_plain or type(weight) is not nn.Parameter or not (bias is None or type(bias) is nn.Parameter):
        return compat.call_module(layer)(*args, **kwargs)
    with compat.without_overrides():
        if type(result := _multiply(args[0], weight, bias)) is not str:
            return result
        counters.record_fallback("linear", result)
        return F.linear(args[0], weight, bias)
