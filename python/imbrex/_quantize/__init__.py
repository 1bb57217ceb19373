"""Stores a model's frozen linear weights in 8 or 4 bits."""

import warnings
from collections import Counter
from typing import TypeVar

import torch
from torch import nn

from imbrex._ops.eligibility import FLOATS
from imbrex._ops.quantized import BLOCK_BYTES
from imbrex._quantize.layer import Group, Quantized, is_finite, quantize_layer
from imbrex._runtime.native import IS_OFF
from imbrex._runtime.structure import repeated_blocks
from imbrex._runtime.target import CPU, has_cpu_kernels, target

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def _is_linear(module: nn.Module) -> bool:
    """Or the same with its weight as [inputs, outputs], as GPT-2 has it."""
    own = dict(module.named_parameters(recurse=False))
    if isinstance(module, nn.Linear):
        return "weight" in own
    if own.keys() != {"weight", "bias"} or next(module.children(), None) is not None:
        return False
    return own["weight"].dim() == 2 and own["weight"].shape[1:] == own["bias"].shape


def _adapters(model: nn.Module) -> set[nn.Module]:
    """A wrapper shows the weight of the layer that it wraps as its own. The other layers in it are adapters."""
    found: set[nn.Module] = set()
    for wrapper in model.modules():
        if next(wrapper.children(), None) is not None and (weight := getattr(wrapper, "weight", None)) is not None:
            found.update(part for part in wrapper.modules() if _is_linear(part) and part.weight is not weight)
    return found


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    """Outside the blocks stand embeddings and heads, which PEFT may still want to train."""
    inside = {part for block in list(repeated_blocks(model)) or [model] for part in block.modules()}
    head = getattr(model, "get_output_embeddings", lambda: None)()
    inside -= _adapters(model) | set(head.modules() if head is not None else ())
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    layers = {
        name: m for name, m in model.named_modules() if m in inside and _is_linear(m) and owners[id(m.weight)] == 1
    }
    frozen = {name: layer for name, layer in layers.items() if not layer.weight.requires_grad}
    return frozen if frozen or any(isinstance(module, Quantized) for module in inside) else layers


def _why_not(weight: torch.Tensor) -> str:
    if type(weight) is not nn.Parameter:
        return f"is a {type(weight).__name__}. Quantise before any other library wraps or shards it"
    if not weight.is_cpu or weight.dtype not in FLOATS:
        return f"is {weight.dtype} on {weight.device}, but must be float32, bfloat16 or float16 on the CPU"
    return "" if is_finite(weight) else "holds an infinity or NaN"


def quantize(model: ModuleT, bits: int = 4) -> ModuleT:
    """Stores the frozen weights of the linear layers in `model`'s blocks in 4 or 8 bits, in place, and returns `model`.

    If none is frozen, as before PEFT has added its adapters, it takes them all, and so freezes them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize: model must be a torch.nn.Module, but is a {type(model).__name__}")
    if type(bits) is not int or bits not in BLOCK_BYTES:
        raise ValueError(f"quantize: bits must be 4 or 8, but is {bits!r}")
    if IS_OFF:
        return model
    if not has_cpu_kernels(CPU):
        raise RuntimeError(f"quantize: the target {target()} has no kernel for it. Leave IMBREX_TARGET out")
    layers = _layers(model)
    for name, layer in layers.items():
        if reason := _why_not(layer.weight):  # type: ignore[arg-type]
            raise ValueError(f"quantize: the weight of {name or 'the model'} {reason}. Nothing was changed")
    if not layers:
        warnings.warn("imbrex: quantize has no effect: no linear layer is left that it could take", stacklevel=2)
    group = Group()
    for layer in layers.values():
        quantize_layer(layer, bits, not isinstance(layer, nn.Linear), group)
    return model
