"""Stops a program that means to train MXFP4 experts, which stock would have widened as they were loaded.

The experts are frozen, though the program has not asked for that. Their biases are not, so an optimiser that steps
one of those shows that the program has frozen nothing there itself.
"""

from functools import cache
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from imbrex._quantize.layer import quantized_layers


@cache
def _guarded_biases() -> WeakIdKeyDictionary:
    biases = WeakIdKeyDictionary()

    def check(optimizer: Optimizer, *_: Any) -> None:
        stepped = (each for group in optimizer.param_groups for each in group["params"])
        if biases and any(each.requires_grad and each in biases for each in stepped):
            raise RuntimeError(
                "This optimiser trains experts whose weights are in MXFP4, and cannot change. Load the model with"
                " quantization_config=Mxfp4Config(dequantize=True) to train them. Or add adapters, or freeze the"
                " experts' biases too"
            )

    register_optimizer_step_pre_hook(check)
    return biases


def refuse_training_around_mxfp4(model: nn.Module) -> None:
    for layer in quantized_layers(model):
        if any(stored.scales is not None for stored in layer.quantized_storages().values()):
            for name, parameter in layer.named_parameters(recurse=False):
                if name not in layer.quantized_names:
                    _guarded_biases()[parameter] = True
