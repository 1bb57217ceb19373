"""Switches a model over to imbrex kernels by replacing the operators that it calls, never its code."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from imbrex._compile.blocks import BlockCompiler, mark_blocks
from imbrex._eager.module_call import call_as
from imbrex._eager.options import KEY, Options, mark, options_of
from imbrex._eager.padding import mark_padded_blocks
from imbrex._runtime.native import IS_OFF
from imbrex._runtime.precision import checked_precision
from imbrex._runtime.target import target

ModuleT = TypeVar("ModuleT", bound=nn.Module)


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


def optimize(
    model: ModuleT,
    *,
    fuse_loss: bool | nn.Module = False,
    compile: bool = False,
    precision: str | None = None,
    skip_padding: bool = False,
) -> ModuleT:
    """Runs `model` on imbrex kernels from now on, and returns it. Its parameters, hooks and class stay as they are.

    fuse_loss: True or the output layer. Training then never holds all the logits. They are computed after all if
        something other than their cross-entropy uses them, and to use them after `backward` is an error.
    compile: traces each kind of repeated block once, and runs it fused.
    precision: of the products: "highest", "high", "int8" or "fp8". The default follows PyTorch's own switch.
    skip_padding: computes only the tokens that the model's mask calls real. Results at padded positions are no longer
        stock's, and a gradient that reaches one is an error.

    A second call adds to the options of the first.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize: model must be a torch.nn.Module, but is a {type(model).__name__}")
    for name, value in ("compile", compile), ("skip_padding", skip_padding):
        if not isinstance(value, bool):
            raise TypeError(f"optimize: {name} must be True or False, but is {value!r}")
    changes: dict[str, Any] = {} if precision is None else {"precision": checked_precision("optimize", precision)}
    target()  # a wrong IMBREX_TARGET is reported here, not in the middle of a step
    output_layers = _output_layers(model, fuse_loss)
    if IS_OFF:
        return model
    fresh = Options()
    for module in model.modules():  # all of them, because each may be called or checkpointed by itself
        before = options_of(module)
        mark(module, replace(before if before and not before.is_implied else fresh, **changes))
    for layer in output_layers:
        vars(layer)[KEY].defers_logits = True
    if (root := options_of(model)) is not None:
        root.is_root, root.fuses_loss = True, root.fuses_loss or bool(output_layers)
        if compile and not mark_blocks(model):
            root.warn_once("compile=True has no effect: the model has no ModuleList or Sequential of repeated blocks")
        if skip_padding and (reason := mark_padded_blocks(model, BlockCompiler)):
            root.warn_once(f"skip_padding has no effect: {reason}")
    return model


def restore(model: ModuleT) -> ModuleT:
    """Undoes `optimize`, and returns `model`."""
    for module in model.modules():
        vars(module).pop(KEY, None)
        if isinstance(forward := vars(module).pop(_Forward.KEY, None), _Forward):
            forward.remove()
    return model


class _Forward:
    """What the first release put in place of each `forward`, and so is in the models that it pickled.

    Such a module gets today's options at its first call. It cannot while it is unpickled, since it is still empty.
    """

    KEY = "_imbrex_forward"
    module: nn.Module
    replaced: Callable[..., Any] | None
    enabled: bool
    defers_logits: bool

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Also lets `inspect.signature` see through, as trainers need it to."""
        return self.replaced or type(self.module).forward.__get__(self.module)

    def remove(self) -> None:
        self.enabled = False  # something else may have wrapped it
        if vars(self.module).get("forward") is self:
            del vars(self.module)["forward"]
            if self.replaced is not None:
                vars(self.module)["forward"] = self.replaced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.enabled:
            return self.__wrapped__(*args, **kwargs)
        for module in self.module.modules():
            if isinstance(forward := vars(module).pop(self.KEY, None), _Forward):
                forward.remove()
                options = options_of(module) or Options(is_root=module is self.module)
                mark(module, replace(options, defers_logits=options.defers_logits or forward.defers_logits))
        return call_as(self.module, self.__wrapped__, args, kwargs)
