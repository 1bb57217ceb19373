"""The mode under which stock PyTorch's calls go to imbrex kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from imbrex import _torch_compat as compat
from imbrex._eager.checkpoint_scope import NO_MODULE, Scope, check_draw, of_thread
from imbrex._eager.lazy_logits import LazyLogits
from imbrex._eager.pooled_results import WITH_MEMORY, call_with_pooled_result
from imbrex._eager.quantized_weight import QuantizedWeight
from imbrex._eager.stock_timing import timed
from imbrex._ops.routes import ROUTES, Route, is_recorded
from imbrex._runtime import counters, precision
from imbrex._runtime.native import native

Step = tuple[Callable[[], Any], Callable[[], Any]]  # before and after a call, as `native.call_between` takes them

# Stock functions that are written in Python, in terms of the calls that have routes.
OPENED: dict[Any, Callable[..., Any]] = {
    F.multi_head_attention_forward: compat.without_override_check(F.multi_head_attention_forward)
}
_WATCHED = {**ROUTES, **OPENED, **WITH_MEMORY}
_IN_DOUBT = "it is in a checkpointed function or an autograd.Function, outside any module"


def setting(holder: Any, name: str, value: Any) -> Step:
    return partial(setattr, holder, name, value), partial(setattr, holder, name, getattr(holder, name))


class RoutingMode(TorchFunctionMode):
    saw_function = False  # someone else's autograd.Function has called an operator that has a route

    @compat.never_compiled(nor_callees=True)
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _WATCHED:
            if type(func) is compat.OpOverload and _can_open(func):
                self.saw_function = True
                steps = [(partial(compat.push_mode, self), compat.pop_mode)]
                return native.call_between(steps, compat.redispatch, (func, types, args, kwargs or {}), {})
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return _traced(func, args, kwargs)
        scope, route = of_thread.scope, ROUTES.get(func)
        if scope is None or LazyLogits in types or QuantizedWeight in types:
            return func(*args, **kwargs)
        if func in WITH_MEMORY:
            if compat.is_forward_ad_enabled() and scope is not NO_MODULE:
                return func(*args, **kwargs)
            return call_with_pooled_result(func, args, kwargs)
        if route is None:
            if any(kind is not Tensor for kind in types):
                return func(*args, **kwargs)
            return native.call_between([(partial(compat.push_mode, self), compat.pop_mode)], OPENED[func], args, kwargs)
        if route.applies is not None and not route.applies(*args, **kwargs):
            return func(*args, **kwargs)
        if not compat.is_forward_ad_enabled():
            self.saw_function = True
        return _take(route, scope, func, args, kwargs)


def _can_open(operator: Any) -> bool:
    """Another library's operator in its autograd.Function may be Python that multiplies, as after widening a weight."""
    if torch.compiler.is_dynamo_compiling() or compat.redispatch is None or compat.is_forward_ad_enabled():
        return False
    return compat.is_foreign_operator(operator) and not torch.is_grad_enabled()


def _take(route: Route, scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if reason := route.why_stock_is_faster(args, kwargs):
        return route.run(func, args, kwargs, reason)
    is_ours = scope.covers_call()
    if route.draws is not None and args and isinstance(args[0], Tensor) and route.draws(*args, **kwargs):
        check_draw(args[0].device, is_ours)
    if is_ours:
        return route.run(func, args, kwargs)
    if (route.family != "gemm" and route.name not in ("add", "mul")) or is_recorded(args, kwargs):
        return route.run(func, args, kwargs, _IN_DOUBT)
    # It saves nothing, so it only has to agree with stock's as closely as stock's switch asks.
    steps = [setting(precision.of_thread, "of_module", precision.switch_of("mkldnn"))]
    return native.call_between(steps, route.run, (func, args, kwargs), {})


@compat.constant_when_traced
def _is_exporting() -> bool:
    """Traced by PyTorch 2.11, stock's function would be true under `torch.compile` too."""
    return torch.compiler.is_exporting()


def _traced(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Our back end fuses stock's calls, so it has to see them. Another fuses all but the products."""
    route = ROUTES.get(func)
    if route is None or route.family == "vector" or compat.is_tracing_for_imbrex() or _is_exporting():
        return func(*args, **kwargs)
    return route.take_traced(func, args, kwargs)


class TimingMode(RoutingMode):
    """Also times the calls that stock takes, for a profile."""

    @compat.never_compiled(nor_callees=True)
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return timed(func, super().__torch_function__, func, types, args, kwargs)


def active_mode() -> RoutingMode | None:
    for index in range(compat.mode_count() - 1, -1, -1):
        if isinstance(mode := compat.mode_at(index), RoutingMode):
            return mode
    return None


def new_mode(is_compiling: bool = False) -> tuple[RoutingMode, Step]:
    mode = TimingMode() if counters.active and not is_compiling else RoutingMode()
    return mode, (partial(compat.push_mode, mode), compat.pop_mode)


def suspension() -> list[Step]:
    """Gives all calls to stock. Under somebody else's mode ours has to stay, and lets them pass."""
    steps = [setting(of_thread, "scope", None)]
    if (count := compat.mode_count()) and isinstance(mode := compat.mode_at(count - 1), RoutingMode):
        steps.append((compat.pop_mode, partial(compat.push_mode, mode)))
    return steps
