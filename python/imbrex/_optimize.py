"""Switches a model over to imbrex kernels by replacing the operators that it calls, never its code."""

import warnings
import weakref
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch import nn

from imbrex import _later_pytorch, _old_pickles, functional
from imbrex._eager import module_call
from imbrex._eager.options import KEY, Options, mark, options_of, release_automatic
from imbrex._flex_attention.redirect import redirect_stock
from imbrex._fused_loss.lazy_logits import deferring
from imbrex._graph.block_call import BlockCall
from imbrex._graph.blocks import mark_blocks, run_block, tracing
from imbrex._graph.decoding.weight_periods import in_period
from imbrex._padding import policy
from imbrex._quantize.bitsandbytes_layers import undo_repacking
from imbrex._runtime.native import IS_OFF, unsuited_pytorch
from imbrex._runtime.precision import checked_precision
from imbrex._runtime.target import target

_old_pickles.install()
if not IS_OFF:
    module_call.install()
    module_call.wrappers += [deferring, tracing, policy.tracking, in_period]
    module_call.wrappers_when_small += [tracing, in_period]
    module_call.before_routing.append(partial(redirect_stock, functional.flex_attention))
    module_call.Blocks.run = run_block
    BlockCall.graph_runner = policy.run_graph

ModuleT = TypeVar("ModuleT", bound=nn.Module)


restored = weakref.WeakSet[nn.Module]()  # These were given to `restore` under `enable`, which then leaves them alone.


def linear_layers_in(head: nn.Module | None) -> list[nn.Module]:
    return [] if head is None else [module for module in head.modules() if isinstance(module, nn.Linear)]


def _output_layers(model: nn.Module, fuse_loss: bool | nn.Module) -> list[nn.Module]:
    if not isinstance(fuse_loss, nn.Module) and not fuse_loss:
        return []
    head = fuse_loss if isinstance(fuse_loss, nn.Module) else getattr(model, "get_output_embeddings", lambda: None)()
    layers = linear_layers_in(head)
    if not layers or not set(layers) <= set(model.modules()):
        raise ValueError(
            "optimize: fuse_loss needs the model's linear output layer. Pass that module, as in fuse_loss=model.head, "
            "unless the model has get_output_embeddings()"
        )
    return layers


def _switch_on(model: nn.Module, **changes: Any) -> None:
    """Gives options to every module, because each may be called or checkpointed by itself."""
    fresh = Options(model=(options_of(model) or Options()).model)
    for module in model.modules():
        before = options_of(module)
        mark(module, replace(before if before and not before.is_implied else fresh, **changes))


_switch_on_exactly = partial(_switch_on, precision="highest")


def checked_options(caller: str, *, precision: str | None, **switches: bool | None) -> dict[str, Any]:
    """Returns the options that were given, as fields of `Options`."""
    changes: dict[str, Any] = {} if precision is None else {"precision": checked_precision(caller, precision)}
    for name, value in switches.items():
        if value is not None and not isinstance(value, bool):
            raise TypeError(f"{caller}: {name} must be True or False, but is {value!r}")
        changes |= {} if value is None else {name: value}
    target()  # A wrong IMBREX_TARGET is reported here, and not in the middle of a step.
    return changes


def is_suited() -> bool:
    """Says whether this PyTorch passes its trial, and warns if it does not."""
    if cause := _later_pytorch.why_unsuited(_switch_on_exactly):
        warnings.warn(f"{unsuited_pytorch(cause)}. The model stays on stock PyTorch", stacklevel=3)
    return not cause


def optimize(
    model: ModuleT,
    *,
    fuse_loss: bool | nn.Module = False,
    compile: bool | None = None,
    precision: str | None = None,
    skip_padding: bool | None = None,
) -> ModuleT:
    """Runs `model` on imbrex kernels from now on, and returns it. Its parameters, hooks and class stay as they are.

    fuse_loss: True or the output layer. Training then never holds all the logits. They are computed after all if
        something other than their cross-entropy uses them, and to use them after `backward` is an error.
    compile: left out, each kind of repeated block is traced once the model has done enough work to pay for that, and
        then runs fused, as a plan. True traces the blocks at the first call, and False never does.
    precision: of the products: "highest", "high", "int8" or "fp8". The default follows PyTorch's own switch.
    skip_padding: left out, traced blocks skip the padded positions that nothing reads and that the model does not
        return. True traces the blocks, and promises that the caller does not read the padded positions of returned
        hidden states or vocabulary logits. False computes every position.

    A second call adds to the options of the first. Those of `enable` and of `imbrex run` no longer apply.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize: model must be a torch.nn.Module, but is a {type(model).__name__}")
    changes = checked_options("optimize", precision=precision, compile=compile, skip_padding=skip_padding)
    output_layers = _output_layers(model, fuse_loss)
    if IS_OFF or not is_suited():
        return model
    release_automatic(sharing_with=model)
    restored.difference_update(model.modules())
    undo_repacking(model)
    _switch_on(model, **changes)
    for layer in output_layers:
        vars(layer)[KEY].defers_logits = True
    if (root := options_of(model)) is not None:
        root.is_root, root.fuses_loss = True, root.fuses_loss or bool(output_layers)
        if root.compile is False and not root.skip_padding:
            _switch_on(model, is_traced=False, holds_traced=False)
        elif not mark_blocks(model, or_itself=bool(skip_padding)) and (compile or skip_padding):
            root.model.warn_once(
                "compile=True has no effect: the model has no ModuleList or Sequential of repeated blocks"
            )
    return model


def restore(model: ModuleT) -> ModuleT:
    """Undoes `optimize`, and returns `model`. Under `enable`, the model stays on stock from now on."""
    _old_pickles.upgrade_first_form(model)
    release_automatic(sharing_with=model)
    if module_call.Automatic.taker is not None:
        restored.update(model.modules())
    for module in model.modules():
        vars(module).pop(KEY, None)
    return model
