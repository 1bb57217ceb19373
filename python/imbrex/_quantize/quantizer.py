"""Implements Transformers' interface for quantisers, through which `from_pretrained` rounds weights as they load."""

from typing import Any

from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.base import HfQuantizer

from imbrex._quantize.config import check_target
from imbrex._quantize.layer import adopt
from imbrex._quantize.rounding import page_out, rounded_parameter, why_not_quantizable
from imbrex._quantize.selection import Place, weights_to_quantize
from imbrex._quantize.weight import QuantizedWeight
from imbrex._runtime.native import IS_OFF

# A saved configuration has this entry, which stops other readers. Folders hold these very words, so they must stay.
FILE_KEY, REFUSAL = "transformers_weights", "These weights are quantised. Put `import imbrex` before from_pretrained"


class _Round(ConversionOps):
    """Quantises the full-width weights of a checkpoint, one at a time."""

    def __init__(self, quantizer: "Quantizer") -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        weights = {name: value[0] if isinstance(value, list) else value for name, value in input_dict.items()}
        for name in weights.keys() & self.quantizer.places:
            weights[name] = self.quantizer.rounded(name, weights[name])
        return weights


class Quantizer(HfQuantizer):
    """Leaves the same model as `imbrex.quantize` does."""

    quantization_config: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.places: dict[str, Place] = {}  # These weights are rounded as they load.
        self.safetensors_files: list[str] = []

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
            weights = weights_to_quantize(model, self.quantization_config, tied)
            self.safetensors_files = [
                each for each in kwargs.get("checkpoint_files") or () if each.endswith(".safetensors")
            ]
            self.places = {name: place for places in weights for name, place in places.items()}
        return model

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.places

    def get_quantize_ops(self) -> ConversionOps:
        return _Round(self)

    def rounded(self, name: str, weight: Tensor) -> Tensor:
        """Rounds a weight, unless the checkpoint has it quantised already."""
        place = self.places[name]
        if weight.shape != place.weight.shape:
            raise ValueError(
                f"{name} is {list(weight.shape)} in the checkpoint, but must be {list(place.weight.shape)}"
            )
        if isinstance(weight, QuantizedWeight):
            if weight.has_blocks():
                return weight
            weight = weight.values_or_copy()
        if reason := why_not_quantizable(weight.cpu()):
            raise ValueError(f"QuantizationConfig: {name} {reason}")
        parameter = rounded_parameter(weight, self.quantization_config.bits, place.is_transposed)
        if not self.safetensors_files:  # Those are read through mappings that go away by themselves.
            page_out(weight)
        return parameter

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        # A weight that the checkpoint lacks has only now been initialised. Tied ones are rounded once.
        by_weight: dict[Tensor, list[str]] = {}
        for name, place in self.places.items():
            by_weight.setdefault(place.weight, []).append(name)
        for weight, names in by_weight.items():
            parameter = self.rounded(names[0], weight)
            for name in names:
                setattr(*self.places[name], parameter)
        adopt(model.modules())
        # Transformers would refuse to cast a model that it knows as quantised, or to train its head.
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        return model
