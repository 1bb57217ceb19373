"""Switches imbrex on for the length of a call of an optimised module.

`Module.__call__` looks for an override before it runs the hooks and `forward`. A descriptor in that place is given
the very module that was called, so no module holds a wrapper, and `forward`, copies and replicas stay as they are.
For any other module it gives what stock's attribute does: None, or what `Module.compile` has put there.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, ClassVar, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from imbrex import _torch_compat as compat
from imbrex._eager import small_inference
from imbrex._eager.backward import hook_nodes
from imbrex._eager.mode import RoutingMode, active_mode, new_mode, suspension
from imbrex._eager.options import KEY, Options, mark, options_of, release_automatic
from imbrex._eager.replay import watch_checkpoints
from imbrex._eager.scope import Reach, Scope, is_in_checkpoint, is_in_function, of_thread
from imbrex._runtime import counters, precision
from imbrex._runtime.modes import announce_read
from imbrex._runtime.native import native
from imbrex._runtime.steps import Step, setting

Call = Callable[..., Any]

# Each option that has a part in a module's call adds a function here. It is given the module, its options, the call
# and whether `torch.compile` is at work, and returns what to call instead.
Wrapper = Callable[[nn.Module, Options, Call, bool], Call]
wrappers: list[Wrapper] = []
wrappers_when_small: list[Wrapper] = []  # A small step of inference gets these in their place.
before_routing: list[Callable[[], None]] = []  # These run whenever a call switches the routing mode on.


class Blocks:
    run: ClassVar[Call]  # Tracing puts the function here that stands for the `forward` of a block.


class Taker(Protocol):
    def take(self, module: nn.Module) -> Options | None: ...
    def promote(self, module: nn.Module) -> None: ...


class Automatic:
    taker: ClassVar[Taker | None] = None  # Under `enable`, it is asked about each module that has no options.


_HAVE_FAST_PATHS = nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention


def _options_of_wrapped(module: nn.Module) -> Options | None:
    """A wrapper of nothing but an optimised model, such as PEFT's, may call its `forward` directly."""
    children = vars(module).get(compat.CHILDREN, ())
    if len(children) != 1 or type(module).__module__.startswith("torch."):
        return None
    (child,) = children.values()
    options = None if child is None else options_of(child)
    if options is None or not options.is_root or options.is_traced or options.defers_logits or options.is_automatic:
        return None
    return options


def _is_plain_inference(module: nn.Module, options: Options) -> bool:
    return not (torch.is_grad_enabled() or options.is_root or isinstance(module, _HAVE_FAST_PATHS))


class _CallOverride:
    @compat.never_compiled(nor_callees=True)
    def __get__(self, module: nn.Module | None, owner: Any = None) -> Callable[..., Any] | None:
        if module is None:
            return None
        attributes = module.__dict__
        compiled: Callable[..., Any] | None = None
        if compat.CALL_OVERRIDE in attributes:  # Every module of the process comes here, and `get` would be a call.
            compiled = attributes[compat.CALL_OVERRIDE]
        if is_dynamo_compiling():  # It comes here only for a module with hooks.
            return compiled
        options = attributes.get(KEY)
        if type(options) is not Options:
            options = options_of(module) or _options_of_wrapped(module)
            if options is None and Automatic.taker is not None:
                options = Automatic.taker.take(module)
        if options is None or (of_thread.stands_aside and not options.is_root and not module.training):
            return compiled
        if options.is_traced and compiled is None:
            return MethodType(_call_block, module)
        if of_thread.is_small and not (options.is_root or options.is_traced or options.may_be_whole or module.training):
            is_linear = compiled is None and isinstance(module, nn.Linear)
            return MethodType(small_inference.call_linear, module) if is_linear else compiled
        scope = of_thread.scope
        if (
            scope is not None
            and (torch.is_grad_enabled() if module.training else _is_plain_inference(module, options))
            and not options.has_own_part()
            and options.precision == precision.of_thread.of_module
            and scope.covers_call()
        ):
            return compiled  # An outer module has seen to everything.
        return MethodType(_call, module)

    def __set__(self, module: nn.Module, compiled: Callable[..., Any] | None) -> None:
        vars(module)[compat.CALL_OVERRIDE] = compiled

    def __delete__(self, module: nn.Module) -> None:
        del vars(module)[compat.CALL_OVERRIDE]


def _has_fast_path(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
    """Stock's fused inference turns off under any mode, and gives other results at padded positions."""
    attention = next(
        part for part in (*module.modules(), None) if part is None or isinstance(part, nn.MultiheadAttention)
    )
    if attention is None or not attention.batch_first or not torch.backends.mha.get_fastpath_enabled():
        return False
    return not (torch.is_grad_enabled() and compat.any_requires_grad(*args, *kwargs.values(), *module.parameters()))


def _small_call(module: nn.Module, options: Options, call: Call) -> Call:
    for wrap in wrappers_when_small:
        call = wrap(module, options, call, False)
    if not options.is_traced:  # A block asks for the mode only if it runs untraced.
        call = partial(small_inference.call_with_mode_if_needed, module, options, call)
    return call if of_thread.is_small else partial(small_inference.noting_draws, options.model, call)


@compat.never_compiled(nor_callees=True)
def _prepare(
    module: nn.Module, call: Call, args: Any, kwargs: dict[str, Any], is_compiling: bool
) -> tuple[list[Step], Call, RoutingMode | None]:
    """Returns what goes round the call, what to call, and the mode if it is a new one."""
    options = options_of(module) or _options_of_wrapped(module)
    if (
        options is None
        or torch.compiler.is_exporting()
        or (options.is_implied and (not (is_compiling or is_in_checkpoint()) or options.came_after_forward_pass()))
    ):
        return [], call, None
    is_inner_part = options.is_automatic and options.holds_traced and not (options.is_root or options.is_traced)
    if is_inner_part and of_thread.scope is None and not of_thread.is_small and Automatic.taker is not None:
        Automatic.taker.promote(module)
        options = vars(module)[KEY]
    with compat.without_overrides():
        is_fused = not module.training and isinstance(module, _HAVE_FAST_PATHS) and _has_fast_path(module, args, kwargs)
        is_small = not module.training and small_inference.is_small(args, kwargs)
    if is_fused:
        counters.record_note(f"{type(module).__name__} ran on stock's fused inference path")
        announce_read(type(module).__name__, (args, kwargs))
    elif is_small and is_compiling:
        counters.record_note("A compiled step of inference was too small to gain, and ran wholly on stock PyTorch")
    if is_fused or (is_small and is_compiling):
        return [*suspension(), setting(of_thread, "stands_aside", True)], call, None

    steps = [
        setting(of_thread, "stands_aside", False),
        setting(of_thread, "is_small", is_small),
        setting(precision.of_thread, "of_module", options.precision),
        *precision.entering_block(precision.precision_of_caller()),
    ]
    if is_small:
        return steps, _small_call(module, options, call), None

    # A reentrant checkpoint repeats a module's call outside the model's, and has to get the same bits both times.
    inherits = (outer := of_thread.scope) is not None and outer.fuses_loss and not is_in_function()
    takes_any_layer = not torch.is_grad_enabled() and options.traces_at_once() and not is_in_function()
    scope, mode = Scope.here(call_as.__code__, Reach.ALL, options.fuses_loss or inherits, takes_any_layer), None
    steps.append(setting(of_thread, "scope", scope))
    if scope.in_function and not compat.is_forward_ad_enabled() and not compat.is_transforming():
        steps.append((partial(compat.set_forward_ad_enabled, True), partial(compat.set_forward_ad_enabled, False)))
    if active_mode() is None:
        mode, pushes = new_mode(is_compiling)
        mode.fuses_loss = scope.fuses_loss
        steps += pushes
        for prepare in before_routing:
            prepare()
    for wrap in wrappers:
        call = wrap(module, options, call, is_compiling)
    return steps, call, mode


@compat.never_compiled(nor_callees=True)
def _finish(outputs: Any, mode: RoutingMode, first_node: int) -> None:
    if torch.is_grad_enabled() and (mode.saw_function or counters.active):
        hook_nodes(
            outputs, first_node, routes=mode.saw_function, times=bool(counters.active), fuses_loss=mode.fuses_loss
        )


@compat.never_compiled(nor_callees=False)
def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    compiled = module.__dict__.get(compat.CALL_OVERRIDE)
    return call_as(module, compiled or compat.call_module(module), args, kwargs, is_compiled=compiled is not None)


@compat.never_compiled(nor_callees=False)
def _call_block(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Goes straight to a block's graph if an outer module has seen to everything, and the block has no hooks."""
    options, scope = block.__dict__[KEY], of_thread.scope
    if (shortcuts := options.model.shortcuts) is not None and (scope is not None or of_thread.is_small):
        result = shortcuts.take(block, options.place, args, kwargs)
        if result is not NotImplemented:
            return result
    has_own_part = options.is_implied or options.is_root or options.defers_logits or of_thread.stands_aside
    if (
        compat.dynamo_callback()
        or has_own_part
        or options.precision != precision.of_thread.of_module
        or (not block.training and isinstance(block, _HAVE_FAST_PATHS))
        or compat.has_hooks(block)
        or compat.is_jit_tracing()
        or ((block.training or torch.is_grad_enabled()) if of_thread.is_small else scope is None)
        or (scope is not None and scope.reach() is not Reach.ALL)
    ):
        return _call(block, *args, **kwargs)
    return Blocks.run(block, *args, **kwargs)


@compat.never_compiled(nor_callees=False)
def call_as(module: nn.Module, call: Call, args: Any, kwargs: dict[str, Any], is_compiled: bool = False) -> Any:
    """Runs `call` with the module's options in force."""
    is_compiling = is_compiled or compat.dynamo_callback() not in (None, False)
    steps, call, mode = _prepare(module, call, args, kwargs, is_compiling)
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


def _adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A new submodule gets its parent's options, and takes over the part of the one that it replaces."""
    if (options := options_of(parent)) is None or child is None or options.is_implied:
        return
    if options.is_automatic:  # The child's first call has the whole model looked at again.
        return
    release_automatic(sharing_with=child)
    replaced, inner = compat.children_of(parent).get(name), Options(options.precision, model=options.model)
    own = options_of(replaced) if replaced is not None else None
    for part in child.modules():
        if options_of(part) is None:
            is_heir = part is child and type(child) is type(replaced)
            mark(part, replace(own, is_root=False) if own is not None and is_heir else inner)


def install() -> None:
    """Hooks into PyTorch. That has to come before any model is optimised, since an unpickled one holds only data."""
    setattr(nn.Module, compat.CALL_OVERRIDE, _CallOverride())
    nn.modules.module.register_module_module_registration_hook(_adopt)
    watch_checkpoints()
