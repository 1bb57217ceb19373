"""Defines the mode under which stock PyTorch's calls go to imbrex kernels."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import ORDINARY_TYPES
from imbrex._dispatch.routes import ROUTES, TOO_SMALL, Route, is_recorded
from imbrex._eager.formulas.deferred import ASSIGNING, STARTING, Deferred, make_plain, note_product, try_formula
from imbrex._eager.formulas.sealed import is_in_sealed_function
from imbrex._eager.pooled_results import POOLED, call_with_pooled_result
from imbrex._eager.scope import Reach, Scope, of_thread
from imbrex._profile.stock_timing import timed
from imbrex._runtime import counters, precision
from imbrex._runtime.calls import tensors_in
from imbrex._runtime.modes import OwnMode, OwnTensor, active_modes, callers_modes, unwatched
from imbrex._runtime.native import native
from imbrex._runtime.open_functions import has_function_begun, open_functions
from imbrex._runtime.steps import Step, popping, pushing, setting

# These stock functions are written in Python, in terms of the calls that have routes.
OPENED: dict[Any, Callable[..., Any]] = {
    F.multi_head_attention_forward: compat.without_override_check(F.multi_head_attention_forward)
}
_WATCHED = {*ASSIGNING, *STARTING, *POOLED, *ROUTES, *OPENED}
_IN_DOUBT = "it is in an autograd.Function or under hooks on saved tensors, outside any module"


class RoutingMode(OwnMode):
    saw_function = False  # Someone else's autograd.Function has called an operator that has a route.
    fuses_loss = False  # The backward passes of those Functions get formulas.

    @compat.never_compiled(nor_callees=True)
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _WATCHED:
            if type(func) is compat.OpOverload and _can_open(func):
                self.saw_function = True
                return native.call_between([pushing(self)], compat.redispatch, (func, types, args, kwargs or {}), {})
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return _traced(func, args, kwargs)
        scope, route = of_thread.scope, ROUTES.get(func)
        if func in ASSIGNING or (Deferred in types and func not in STARTING):
            make_plain(tensors_in((args, kwargs)))
            types = [*map(type, tensors_in((args, kwargs)))]
        is_passed_over = of_thread.is_small and route is not None and route.family == "vector" and not route.draws
        if scope is None or (is_passed_over and not counters.active):
            return func(*args, **kwargs)
        if kinds := [kind for kind in types if kind not in ORDINARY_TYPES]:  # Even to ask its size could be a call.
            is_own = any(issubclass(kind, OwnTensor) for kind in kinds)
            if route is not None and route.applies is None and not is_own:
                counters.record_fallback(route.name, f"no kernel for a {kinds[0].__name__}")
            return func(*args, **kwargs)
        is_in_pass = scope.most is not Reach.ALL or has_function_begun()
        takes_formulas = is_in_pass and func in STARTING and (scope.fuses_loss or is_in_sealed_function(Deferred))
        if takes_formulas and (result := try_formula(func, args, kwargs)) is not None:
            self.saw_function = True
            return result
        if func in POOLED and (scope.most is not Reach.ALL or not compat.is_forward_ad_enabled()):
            return call_with_pooled_result(func, args, kwargs)
        if route is None:
            if func in OPENED:
                return native.call_between([pushing(self)], OPENED[func], args, kwargs)
            return func(*args, **kwargs)
        if route.applies is not None and not route.applies(*args, **kwargs):
            return func(*args, **kwargs)
        if not compat.is_forward_ad_enabled():
            self.saw_function = True
        result = _take(route, scope, func, args, kwargs)
        if is_in_pass and route.family == "gemm":
            note_product(result)
        return result


def _can_open(operator: Any) -> bool:
    """Says whether to keep the mode on inside another library's operator, which its autograd.Function has called.

    The operator may be written in Python, and multiply matrices that imbrex can take, as after widening a weight.
    """
    if torch.compiler.is_dynamo_compiling() or compat.redispatch is None or compat.is_forward_ad_enabled():
        return False
    return compat.is_foreign_operator(operator) and not torch.is_grad_enabled()


def _take(route: Route, scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    reason = route.why_stock_is_faster(args, kwargs)
    if reason and not (reason is TOO_SMALL and scope.takes_any_layer and route.name in ("linear", "grouped_mm")):
        return route.run(func, args, kwargs, reason)
    reach = scope.reach()
    if route.is_drawing(args, kwargs):
        can_redraw = reach is Reach.ALL or (reach is Reach.DRAWS and _take_draws_in_backward(scope))
        return route.run(func, args, kwargs, "" if can_redraw else _IN_DOUBT)
    if of_thread.is_small:  # The mode is often off in such a step, and the other results must not depend on that.
        if route.family != "gemm":
            return route.run(func, args, kwargs, TOO_SMALL)
        of_thread.took_matmul = True
    if reach is Reach.ALL:
        return route.run(func, args, kwargs)
    if (route.family != "gemm" and route.name not in ("add", "mul")) or is_recorded(args, kwargs):
        return route.run(func, args, kwargs, _IN_DOUBT)
    # It saves nothing, so it only has to agree with stock's as closely as stock's switch asks.
    steps = [setting(precision.of_thread, "of_module", precision.switch_of("mkldnn"))]
    return native.call_between(steps, route.run, (func, args, kwargs), {})


def _take_draws_in_backward(scope: Scope) -> bool:
    """Hooks the Functions that have begun in this scope, which may draw again. Returns false if it cannot find them."""
    if not has_function_begun():
        return True
    contexts = open_functions(since=scope.entry)
    for context in contexts:
        route_backward_pass(context, scope.fuses_loss)
    return bool(contexts)


@compat.constant_when_traced
def is_exporting() -> bool:
    """Says whether a model is being exported. Traced by PyTorch 2.11, stock's function is true in any compilation."""
    return torch.compiler.is_exporting()


def _traced(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Handles a call while Dynamo traces.

    imbrex's back end fuses stock's calls, so it has to see them. Another back end fuses the element-wise calls itself,
    and gets our operators for the rest.
    """
    route = ROUTES.get(func)
    if route is None or route.family == "vector" or compat.is_tracing_for_imbrex() or is_exporting():
        return func(*args, **kwargs)
    return route.take_traced(func, args, kwargs)


class TimingMode(RoutingMode):
    """Also times the calls that stock takes, for a profile."""

    @compat.never_compiled(nor_callees=True)
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return RoutingMode.__torch_function__(self, func, types, args, kwargs)
        return timed(func, super().__torch_function__, func, types, args, kwargs)


class _BackwardMode(RoutingMode):
    """Runs a Function's backward pass. Outside any module it takes only draws, and products that are not recorded."""

    def __init__(self, fuses_loss: bool) -> None:
        super().__init__()
        self._own_scope = Scope.here(None, Reach.DRAWS, fuses_loss)

    def scope(self) -> Scope:
        inner = of_thread.scope
        return inner if inner is not None and inner.backward_pass == compat.backward_pass_id() else self._own_scope

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        steps = [setting(of_thread, "scope", self.scope())]
        return native.call_between(steps, super().__torch_function__, (func, types, args, kwargs), {})


def route_backward_pass(node: Any, fuses_loss: bool) -> None:
    """Switches a mode on for a Function's backward pass. Autograd restores the modes after each node."""
    if "imbrex_routes" not in vars(node):
        node.imbrex_routes = True
        node.register_prehook(lambda _: compat.push_mode(_BackwardMode(fuses_loss)))


def active_mode() -> RoutingMode | None:
    return next((mode for mode in reversed(active_modes()) if isinstance(mode, RoutingMode)), None)


def current_scope() -> Scope | None:
    mode = active_mode()
    return None if mode is None else mode.scope() if isinstance(mode, _BackwardMode) else of_thread.scope


def new_mode(is_compiling: bool = False) -> tuple[RoutingMode, list[Step]]:
    """Returns a mode, and the steps that put it under the caller's modes, so that those see each call first."""
    mode, others = TimingMode() if counters.active and not is_compiling else RoutingMode(), callers_modes()
    return mode, [*map(popping, reversed(others)), pushing(mode), *map(pushing, others)]


def suspension() -> list[Step]:
    """Gives all calls to stock. Under somebody else's mode ours has to stay, and lets them pass."""
    steps = [setting(of_thread, "scope", None), *unwatched()]
    for mode in map(compat.mode_at, reversed(range(compat.mode_count()))):
        if not isinstance(mode, OwnMode):
            break
        steps += [popping(mode)]
    return steps
