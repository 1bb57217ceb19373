"""Implements Transformers' interface for quantisers, through which `from_pretrained` makes quantised layers."""

from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers.base import HfQuantizer

from imbrex._quantize.config import check_target
from imbrex._quantize.entries import BLOCKS, DESCRIPTION, PLACEHOLDER_SHAPE, check_entries
from imbrex._quantize.layer import adopt, is_transposed, rounded_parameter
from imbrex._quantize.selection import layers_to_quantize, why_not_quantizable
from imbrex._quantize.weight import QuantizedWeight, quantized_parameter
from imbrex._runtime.native import IS_OFF

# A saved configuration has this entry, which stops other readers. Folders hold these very words, so they must stay.
FILE_KEY, REFUSAL = "transformers_weights", "These weights are quantised. Put `import imbrex` before from_pretrained"

_BLOCKS, _DESCRIPTION, _WEIGHT = (rf"\.{name}$" for name in (BLOCKS, DESCRIPTION, "weight"))


def _layer_of(model: nn.Module, name_of_weight: str) -> Any:
    return model.get_submodule(name_of_weight.rpartition(".")[0])


class ReadEntries(ConversionOps):
    """Makes a quantised weight out of its entries in a checkpoint, and passes an ordinary weight on."""

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        name, found = kwargs["full_layer_name"], {pattern: tensors[0] for pattern, tensors in input_dict.items()}
        if found.keys() == {_WEIGHT} and found[_WEIGHT].shape != PLACEHOLDER_SHAPE:
            return {name: found[_WEIGHT]}
        if _BLOCKS not in found or _DESCRIPTION not in found:
            raise ValueError(f"{name} is quantised, but the checkpoint lacks its {BLOCKS} or its {DESCRIPTION}")
        layer = _layer_of(kwargs["model"], name)
        outputs, inputs = layer.weight.shape[::-1] if is_transposed(layer) else layer.weight.shape
        check_entries(found[_BLOCKS], found[_DESCRIPTION], outputs=outputs, inputs=inputs)
        dtype = found.get(_WEIGHT, layer.weight).dtype  # Transformers has cast the placeholder as it would the weight.
        weight: Any = quantized_parameter(found[_BLOCKS].contiguous(), inputs, dtype, is_transposed(layer))
        return {name: weight.values_or_copy() if IS_OFF else weight}


class _Round(ConversionOps):
    """Quantises the full-width weights of a checkpoint, one at a time."""

    def __init__(self, quantizer: "Quantizer") -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        weights = {name: value[0] if isinstance(value, list) else value for name, value in input_dict.items()}
        for name in weights.keys() & self.quantizer.names:
            weights[name] = self.quantizer.rounded(kwargs["model"], name, weights[name])
        return weights


class Quantizer(HfQuantizer):
    """Leaves the same model as `imbrex.quantize` does."""

    quantization_config: Any
    names: frozenset[str] = frozenset()  # These weights are rounded as they load.

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        places = kwargs.get("device_map")
        if isinstance(places, dict) and "disk" in places.values():
            raise ValueError("imbrex's quantised weights cannot be offloaded. Leave 'disk' out of device_map")

    def update_attn_implementation(self, config: Any) -> Any:
        """Takes out the message to other readers. This hook gets the configuration before the files are looked for."""
        if getattr(config, FILE_KEY, None) == REFUSAL:
            delattr(config, FILE_KEY)
        return config

    update_tp_plan = update_attn_implementation  # Earlier releases of Transformers call this one at that point.

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if not self.pre_quantized and not IS_OFF:
            check_target("QuantizationConfig")
            tied = getattr(model, "all_tied_weights_keys", {})  # They are not tied until they have been loaded.
            self.names = frozenset(f"{name}.weight" for name in layers_to_quantize(model)) - {*tied, *tied.values()}
        return model

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.names

    def get_quantize_ops(self) -> ConversionOps:
        return _Round(self)

    def get_weight_conversions(self) -> list[WeightConverter]:
        if not self.pre_quantized:
            return []
        return [WeightConverter([_BLOCKS, _DESCRIPTION, _WEIGHT], ".weight", operations=[ReadEntries()])]

    def rounded(self, model: nn.Module, name: str, weight: Tensor) -> nn.Parameter:
        layer = _layer_of(model, name)
        if weight.shape != layer.weight.shape:
            raise ValueError(
                f"{name} is {list(weight.shape)} in the checkpoint, but must be {list(layer.weight.shape)}"
            )
        if reason := why_not_quantizable(weight.cpu()):
            raise ValueError(f"QuantizationConfig: {name} {reason}")
        return rounded_parameter(weight, self.quantization_config.bits, is_transposed(layer))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for name in self.names:  # A weight that the checkpoint lacks has only now been initialised.
            if not isinstance((layer := _layer_of(model, name)).weight, QuantizedWeight):
                layer.weight = self.rounded(model, name, layer.weight)
        adopt(model.modules())
        # Transformers would refuse to cast a model that it knows as quantised, or to train its head.
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        return model
