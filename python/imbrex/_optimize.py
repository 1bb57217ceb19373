"""Switches a model over to imbrex kernels by replacing the operators that it calls, never its code."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from imbrex._eager.lazy_logits import Deferring
from imbrex._eager.mode import RoutingMode, region
from imbrex._runtime.native import IS_OFF, target

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_MARK = "_imbrex_forward"


class _Current(threading.local):
    mode: RoutingMode | None = None


_current = _Current()


def _is_our_back_end() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    compiler = InstructionTranslator.current_tx().output.compiler_fn
    return "imbrex" in (getattr(compiler, "_compiler_name", None), getattr(compiler, "__name__", None))


# What torch.compiler.assume_constant_result sets, without the seconds that it takes to import Dynamo.
vars(_is_our_back_end)["_dynamo_marked_constant"] = True


def _deferring(forward: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with Deferring():
            return forward(*args, **kwargs)

    return call


class _Forward:
    """Stands in for one module's `forward`. Unlike hooks it is unwound by Ctrl-C, and unlike a closure it is
    copied and pickled with the module."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.enabled, self.defers_logits = module, True, False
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
            if _is_our_back_end():  # it fuses stock's calls, so it has to see them
                return forward(*args, **kwargs)
            with RoutingMode():
                return forward(*args, **kwargs)
        if self.defers_logits and self.module.training and torch.is_grad_enabled():
            forward = _deferring(forward)
        outer = _current.mode
        if outer is not None and outer.region == region():
            return forward(*args, **kwargs)
        mode = outer or RoutingMode()
        outer_region = mode.region
        try:
            _current.mode, mode.region = mode, region()
            if outer is not None:
                return forward(*args, **kwargs)
            with mode:
                return forward(*args, **kwargs)
        finally:
            _current.mode, mode.region = outer, outer_region


def _output_layers(model: nn.Module, fuse_loss: bool | nn.Module) -> list[nn.Module]:
    if not isinstance(fuse_loss, nn.Module) and not fuse_loss:
        return []
    head = fuse_loss if isinstance(fuse_loss, nn.Module) else getattr(model, "get_output_embeddings", lambda: None)()
    layers: list[nn.Module] = (
        [module for module in head.modules() if isinstance(module, nn.Linear)] if head is not None else []
    )
    if not layers or not set(layers) <= set(model.modules()):
        raise ValueError(
            "optimize: fuse_loss needs the model's linear output layer. Pass that module, as in fuse_loss=model.head, "
            "unless the model has get_output_embeddings()"
        )
    return layers


def optimize(model: ModuleT, *, fuse_loss: bool | nn.Module = False) -> ModuleT:
    """Runs `model` on imbrex kernels from now on, and returns it. Its parameters, hooks and class stay as they are.

    With `fuse_loss`, which is True or the output layer, training never holds all the logits. They are computed
    after all if something other than their cross-entropy uses them, and to use them after `backward` is an error.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize: model must be a torch.nn.Module, but is a {type(model).__name__}")
    target()  # a wrong IMBREX_TARGET is reported here, not in the middle of a step
    output_layers = _output_layers(model, fuse_loss)
    if IS_OFF:
        return model
    for module in model.modules():  # all of them, because each may be called or checkpointed by itself
        if _MARK not in vars(module) and not type(module).__module__.startswith("torch.jit"):
            vars(module)[_MARK] = vars(module)["forward"] = _Forward(module)
    for layer in output_layers:
        vars(layer)[_MARK].defers_logits = True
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
