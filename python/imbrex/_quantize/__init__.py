"""Stores a model's frozen weights in 8 or 4 bits."""

import warnings
from typing import TypeVar

from torch import nn

from imbrex._quantize.config import QuantizationConfig, check_options, check_target
from imbrex._quantize.layer import adopt
from imbrex._quantize.rounding import page_out, rounded_parameter, why_not_quantizable
from imbrex._quantize.selection import weights_to_quantize
from imbrex._runtime.native import IS_OFF

__all__ = ["QuantizationConfig", "quantize"]

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def quantize(model: ModuleT, bits: int = 4, *, embeddings: bool = False, output_layer: bool = False) -> ModuleT:
    """Stores the frozen weights of the linear layers and experts in `model`'s blocks in 4 or 8 bits, in place.

    If none is frozen, as before PEFT has added its adapters, it takes them all, and so freezes them. `embeddings` and
    `output_layer` add those. If the two are tied, either option takes both. Returns `model`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize: model must be a torch.nn.Module, but is a {type(model).__name__}")
    check_options("quantize", bits, embeddings=embeddings, output_layer=output_layer)
    if IS_OFF:
        return model
    check_target("quantize")
    weights = weights_to_quantize(model, QuantizationConfig(bits, embeddings, output_layer))
    for places in weights:
        name, place = next(iter(places.items()))
        if reason := why_not_quantizable(place.weight):
            name = name.removesuffix("weight").removesuffix(".") or "the model"
            raise ValueError(f"quantize: the weight of {name} {reason}. Nothing was changed")
    if not weights:
        warnings.warn("imbrex: quantize has no effect: no linear layer is left that it could take", stacklevel=2)
        return model
    for places in weights:
        first = next(iter(places.values()))
        weight = rounded_parameter(first.weight, bits, first.is_transposed)
        page_out(first.weight)
        for module, name in places.values():
            setattr(module, name, weight)
    adopt(model.modules())
    return model
