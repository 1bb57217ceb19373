"""Stores a model's frozen linear weights in 8 or 4 bits."""

import warnings
from typing import Any, TypeVar

from torch import nn

from imbrex._quantize import libraries
from imbrex._quantize.config import QuantizationConfig, check_bits, check_target
from imbrex._quantize.layer import adopt, is_transposed, rounded_parameter
from imbrex._quantize.selection import layers_to_quantize, why_not_quantizable
from imbrex._runtime.native import IS_OFF

__all__ = ["QuantizationConfig", "quantize"]

ModuleT = TypeVar("ModuleT", bound=nn.Module)

libraries.connect_when_imported()


def quantize(model: ModuleT, bits: int = 4) -> ModuleT:
    """Stores the frozen weights of the linear layers in `model`'s blocks in 4 or 8 bits, in place, and returns `model`.

    If none is frozen, as before PEFT has added its adapters, it takes them all, and so freezes them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize: model must be a torch.nn.Module, but is a {type(model).__name__}")
    check_bits("quantize", bits)
    if IS_OFF:
        return model
    check_target("quantize")
    layers: dict[str, Any] = layers_to_quantize(model)
    for name, layer in layers.items():
        if reason := why_not_quantizable(layer.weight):
            raise ValueError(f"quantize: the weight of {name or 'the model'} {reason}. Nothing was changed")
    if not layers:
        warnings.warn("imbrex: quantize has no effect: no linear layer is left that it could take", stacklevel=2)
        return model
    for layer in layers.values():
        layer.weight = rounded_parameter(layer.weight, bits, is_transposed(layer))
    adopt(model.modules())
    return model
