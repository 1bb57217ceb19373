"""Switches a model over to imbrex kernels by replacing the operators that it calls, never its code."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from imbrex._routes import ROUTES
from imbrex._runtime import target

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_MARK = "_imbrex_forward"


def _region() -> tuple[object, bool]:
    """Changes on entering a checkpoint: one kind sets hooks on saved tensors, the other is an autograd.Function."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0], torch._C._is_fwd_grad_enabled()


class _Rerouting(TorchFunctionMode):
    """Sends the calls of ROUTES to imbrex kernels.

    A checkpointed function is run again in the backward pass, where this mode is on only inside optimised
    modules. Both runs must save the same tensors and draw the same masks, so what such a function calls
    outside those modules is left to stock.
    """

    def __init__(self) -> None:
        super().__init__()
        self.region: object = None  # in which the innermost optimised module was entered

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        route = ROUTES.get(func)
        if route is None:
            return func(*args, **(kwargs or {}))
        repeatable = torch.compiler.is_dynamo_compiling() or self.region == _region()
        refusal = "" if repeatable else "it is in a checkpointed function or an autograd.Function, outside any module"
        return route.take(func, args, kwargs or {}, refusal)


class _Current(threading.local):
    mode: _Rerouting | None = None


_current = _Current()


class _Forward:
    """Stands in for one module's `forward`. Unlike hooks it is unwound by Ctrl-C, and unlike a closure it is
    copied and pickled with the module."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.enabled = module, True
        self.replaced: Callable[..., Any] | None = module.__dict__.get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Also lets `inspect.signature` see through, as trainers need it to."""
        return self.replaced or type(self.module).forward.__get__(self.module)

    def __getattr__(self, name: str) -> Any:
        if name in ("__code__", "__name__", "__qualname__"):  # tracers read these
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self.__wrapped__
        if not self.enabled or torch.compiler.is_exporting():  # an exported program should not need imbrex
            return forward(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            with _Rerouting():
                return forward(*args, **kwargs)
        outer = _current.mode
        if outer is not None and outer.region == _region():
            return forward(*args, **kwargs)
        mode = outer or _Rerouting()
        outer_region = mode.region
        try:
            _current.mode, mode.region = mode, _region()
            if outer is not None:
                return forward(*args, **kwargs)
            with mode:
                return forward(*args, **kwargs)
        finally:
            _current.mode, mode.region = outer, outer_region


def optimize(model: ModuleT) -> ModuleT:
    """Runs `model` on imbrex kernels from now on, and returns it. Its parameters, hooks and class stay as they are."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize: model must be a torch.nn.Module, but is a {type(model).__name__}")
    target()  # a wrong IMBREX_TARGET is reported here, not in the middle of a step
    for module in model.modules():  # all of them, because each may be called or checkpointed by itself
        if _MARK not in vars(module) and not type(module).__module__.startswith("torch.jit"):
            vars(module)[_MARK] = vars(module)["forward"] = _Forward(module)
    return model


def restore(model: ModuleT) -> ModuleT:
    """Undoes `optimize`, and returns `model`."""
    for module in model.modules():
        forward = vars(module).pop(_MARK, None)
        if forward is None:
            continue
        forward.enabled = False  # something else may have wrapped it since
        replaced = forward.replaced
        if vars(module).get("forward") is forward:
            del vars(module)["forward"]
            if replaced is not None:
                vars(module)["forward"] = replaced
    return model
