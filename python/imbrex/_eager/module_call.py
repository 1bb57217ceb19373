"""Switches imbrex on for the length of a call of an optimised module.

`Module.__call__` looks for an override before it runs the hooks and `forward`. A descriptor in that place is given
the very module that was called, so no module holds a wrapper, and `forward`, copies and replicas stay as they are.
For any other module it gives what stock's attribute does: None, or what `Module.compile` has put there.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from imbrex import _torch_compat as compat
from imbrex._eager import lazy_logits, stock_flex_attention
from imbrex._eager.backward import hook_nodes
from imbrex._eager.checkpoint_scope import Scope, is_in_checkpoint, is_in_function, of_thread
from imbrex._eager.mode import RoutingMode, Step, active_mode, new_mode, setting, suspension
from imbrex._eager.options import KEY, Options, mark, on_first_use, options_of
from imbrex._eager.packed_tokens import forward_without_padding
from imbrex._eager.padding import call_noting_masks, padding_of
from imbrex._runtime import counters, precision
from imbrex._runtime.native import IS_OFF, native

_MOST_DECODED = 32  # tokens in a step of inference that is left to stock
_FEW_ELEMENTS = 1 << 13
_HAVE_FAST_PATHS = nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention


def _options_of_wrapped(module: nn.Module) -> Options | None:
    """A wrapper of nothing but an optimised model, such as PEFT's, may call its `forward` directly."""
    children = vars(module).get(compat.CHILDREN, ())
    if len(children) != 1 or type(module).__module__.startswith("torch."):
        return None
    (child,) = children.values()
    options: Options | None = getattr(child, "__dict__", {}).get(KEY)
    if options is None or not options.is_root or options.compiler or options.defers_logits or options.skips_padding:
        return None
    return options


class _CallOverride:
    @compat.never_compiled(nor_callees=True)
    def __get__(self, module: nn.Module | None, owner: Any = None) -> Callable[..., Any] | None:
        if module is None:
            return None
        compiled: Callable[..., Any] | None = module.__dict__.get(compat.CALL_OVERRIDE)
        if is_dynamo_compiling():  # it comes here only for a module with hooks
            return compiled
        options: Options | None = module.__dict__.get(KEY) or _options_of_wrapped(module)
        if options is None or (of_thread.stands_aside and not options.is_root and not module.training):
            return compiled
        scope = of_thread.scope
        if (
            scope is not None
            and module.training
            and not options.has_own_part()
            and options.precision == precision.of_thread.of_module
            and torch.is_grad_enabled()
            and scope.is_current()
        ):
            return compiled  # an outer module has seen to everything
        return MethodType(_call, module)

    def __set__(self, module: nn.Module, compiled: Callable[..., Any] | None) -> None:
        vars(module)[compat.CALL_OVERRIDE] = compiled

    def __delete__(self, module: nn.Module) -> None:
        del vars(module)[compat.CALL_OVERRIDE]


def _is_too_small(args: Any, kwargs: dict[str, Any]) -> bool:
    """Decoding makes some thousand calls for each token, and all are too small for imbrex to gain."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if any(t.dim() == 2 and t.dtype == torch.int64 and t.numel() <= _MOST_DECODED for t in tensors):
        return all(t.numel() < _FEW_ELEMENTS or not t.is_floating_point() for t in tensors)
    return bool(tensors) and all(t.is_floating_point() and t.numel() < _FEW_ELEMENTS for t in tensors)


def _has_fast_path(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
    """Stock's fused inference turns off under any mode, and gives other results at padded positions."""
    attention = next(
        part for part in (*module.modules(), None) if part is None or isinstance(part, nn.MultiheadAttention)
    )
    if attention is None or not attention.batch_first or not torch.backends.mha.get_fastpath_enabled():
        return False
    return not (torch.is_grad_enabled() and compat.any_requires_grad(*args, *kwargs.values(), *module.parameters()))


def _why_stand_aside(module: nn.Module, options: Options, args: Any, kwargs: dict[str, Any]) -> str:
    if isinstance(module, _HAVE_FAST_PATHS) and _has_fast_path(module, args, kwargs):
        return f"{type(module).__name__} ran on stock's fused inference path"
    is_inference = not torch.is_grad_enabled() and not is_in_function()
    if is_inference and of_thread.scope is None and not native.is_forced() and _is_too_small(args, kwargs):
        return "A step of inference was too small to gain, and ran wholly on stock PyTorch"
    return ""


@compat.never_compiled(nor_callees=True)
def _prepare(
    module: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any], is_compiling: bool
) -> tuple[list[Step], Callable[..., Any], RoutingMode | None]:
    """What goes round the call, what to call, and the mode if it is a new one."""
    options = options_of(module) or _options_of_wrapped(module)
    if (
        options is None
        or torch.compiler.is_exporting()
        or (options.is_implied and (not (is_compiling or is_in_checkpoint()) or options.came_after_forward_pass()))
    ):
        return [], call, None
    if not module.training:
        with compat.without_overrides():
            reason = _why_stand_aside(module, options, args, kwargs)
        if reason:
            counters.record_note(reason)
            return [*suspension(), setting(of_thread, "stands_aside", True)], call, None

    scope = Scope(compat.top_saved_tensors_hooks(True), compat.backward_pass_id(), is_in_function(), _call.__code__)
    if (outer := of_thread.scope) is not None and outer.padding is not None and outer.covers_call():
        scope = scope._replace(padding=outer.padding)
    steps = [setting(of_thread, "scope", scope), setting(precision.of_thread, "of_module", options.precision)]
    if of_thread.stands_aside:
        steps.append(setting(of_thread, "stands_aside", False))
    if scope.in_function and not compat.is_forward_ad_enabled() and not compat.is_transforming():
        steps.append((partial(compat.set_forward_ad_enabled, True), partial(compat.set_forward_ad_enabled, False)))
    if not options.precision and (name := precision.precision_of_forward_pass()) != precision.precision_of_caller():
        call = precision.in_this_thread(name)(call)
    mode = None
    if active_mode() is None:
        mode, step = new_mode(is_compiling)
        steps.append(step)
        stock_flex_attention.redirect()

    if module.training and torch.is_grad_enabled():
        if is_compiling and options.fuses_loss:
            options.warn_once("fuse_loss has no effect under torch.compile. Use optimize(model, compile=True) instead")
        elif options.defers_logits and not is_compiling:
            call = lazy_logits.deferring(module, options, call)
    if compiler := options.compiler or (options.skips_padding and options.padding_state.compilers.get(type(module))):
        call = partial(compiler, module, call)
    elif options.padding_state is not None and is_compiling:
        options.warn_once("skip_padding has no effect under torch.compile. Use optimize(model, compile=True) instead")
    elif options.skips_padding:
        call = partial(_call_without_padding, module, call)
    elif options.padding_state is not None:
        call = partial(call_noting_masks, module, options, call)
    return steps, call, mode


def _call_without_padding(block: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return forward_without_padding(block, padding_of(block, args, kwargs), args, kwargs)

    return with_forward(block, forward, call, args, kwargs)


@compat.never_compiled(nor_callees=True)
def _finish(outputs: Any, mode: RoutingMode, first_node: int) -> None:
    if torch.is_grad_enabled() and (mode.saw_function or counters.active):
        hook_nodes(outputs, first_node, routes=mode.saw_function, times=bool(counters.active))


@compat.never_compiled(nor_callees=False)
def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    compiled = module.__dict__.get(compat.CALL_OVERRIDE)
    is_compiling = compiled is not None or compat.dynamo_callback() not in (None, False)
    steps, call, mode = _prepare(module, compiled or compat.call_module(module), args, kwargs, is_compiling)
    first_node = compat.next_node_number()
    outputs = native.call_between(steps, call, args, kwargs)
    if mode is not None:
        _finish(outputs, mode, first_node)
    return outputs


@compat.never_compiled(nor_callees=False)
def with_forward(
    module: nn.Module, forward: Callable[..., Any], call: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Runs `call`, and so the module's hooks, with another `forward`. That is in place only until it is entered."""
    attributes = vars(module)
    own = attributes.get("forward")

    def put_back() -> None:
        if attributes.get("forward") is entered:
            attributes.pop("forward") if own is None else attributes.update(forward=own)

    def entered(*args: Any, **kwargs: Any) -> Any:
        put_back()
        return forward(*args, **kwargs)

    try:
        attributes["forward"] = entered
        return call(*args, **kwargs)
    finally:
        put_back()


def call_as(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`forward`, as if it were a call of the optimised module, but without its hooks."""
    return native.call_between(*_prepare(module, forward, args, kwargs, False)[:2], args, kwargs)


def _adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A new submodule gets its parent's options, and takes over the part of the one that it replaces."""
    if (options := options_of(parent)) is None or child is None or options.is_implied:
        return
    replaced, inner = compat.children_of(parent).get(name), Options(options.precision, warned=options.warned)
    own = options_of(replaced) if replaced is not None else None
    for part in child.modules():
        if options_of(part) is None:
            is_heir = part is child and type(child) is type(replaced)
            mark(part, replace(own, is_root=False) if own is not None and is_heir else inner)


def _install() -> None:
    if not IS_OFF:
        setattr(nn.Module, compat.CALL_OVERRIDE, _CallOverride())
        nn.modules.module.register_module_module_registration_hook(_adopt)


on_first_use.append(_install)
