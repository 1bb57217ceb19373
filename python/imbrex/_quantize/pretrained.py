"""Lets `save_pretrained` and `from_pretrained` keep quantised weights.

Transformers picks a quantiser by the `quantization_config` in a folder. But `quantize` may be given only a part of a
model, models may share one configuration, and a merge widens layers again. So that entry is not kept in the
configuration. It is written as the model is saved, from the layers that it then has.
"""

import inspect
import json
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from imbrex._ops.quantized_format import bits_of
from imbrex._quantize.config import METHOD, QuantizationConfig
from imbrex._quantize.entries import DESCRIPTION, PLACEHOLDER_SHAPE
from imbrex._quantize.layer import quantized_layers
from imbrex._quantize.quantizer import FILE_KEY, REFUSAL, Quantizer

_KEY = "quantization_config"


class _RegisteredConfig(QuantizationConfig, QuantizationConfigMixin):  # type: ignore[misc]
    """Transformers registers only subclasses of its own class. Its `from_dict` gives the public one."""

    @classmethod
    def from_dict(cls, options: dict[str, Any]) -> QuantizationConfig:  # type: ignore[override]
        return QuantizationConfig.from_dict(options)


def _bits_to_save(model: Any, state: dict[str, Any] | None) -> list[int]:
    """Returns the width of each weight that will be saved as blocks."""
    if state is not None:
        return [int(entry[1]) for name, entry in state.items() if name.endswith(f".{DESCRIPTION}")]
    layers = [layer for layer in quantized_layers(model) if not layer.quantized_group.has_widened]
    return [bits_of(stored.blocks) for layer in layers if (stored := layer.quantized_storage())]


def _refuse_other_readers(path: Path) -> None:
    """Edits a saved configuration so that `from_pretrained` raises unless our quantiser is there to undo that.

    Transformers only warns of a quantiser that it does not know. It does refuse the placeholders, but advises
    `ignore_mismatched_sizes`, which would make those layers random. So our message stands as the name of the weights'
    file, which Transformers refuses and quotes.
    """
    if path.is_file() and _KEY in (settings := json.loads(path.read_text(encoding="utf-8"))):
        settings[FILE_KEY] = REFUSAL
        path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _saving(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(self, *args, **kwargs)
        settings, bits = vars(self.config), _bits_to_save(self, call.arguments.get("state_dict"))
        before = settings.get(_KEY)
        method = before.get("quant_method") if isinstance(before, dict) else getattr(before, "quant_method", None)
        if method not in (None, METHOD) or not (bits or method):
            return stock(self, *args, **kwargs)
        settings.pop(_KEY, None)  # A configuration that was read from a quantised folder has one of ours.
        if bits:
            settings[_KEY] = QuantizationConfig(bits=min(bits)).to_dict()
            call.arguments["save_original_format"] = False  # That form may join or permute the weights.
        try:
            result = stock(*call.args, **call.kwargs)
        finally:
            settings.pop(_KEY, None)
            if before is not None:
                settings[_KEY] = before
        is_writer = getattr(self, "should_save_on_this_rank", bool)(call.arguments.get("is_main_process", True))
        if bits and is_writer:
            _refuse_other_readers(Path(call.arguments["save_directory"]) / "config.json")
        return result

    return save_pretrained


def _loading(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the step that sees a checkpoint's entries, so that blocks load even where no configuration names them.

    That is so in older folders, and where the caller passes a configuration of their own.
    """

    @wraps(stock)
    def convert_and_load(*args: Any, **kwargs: Any) -> Any:
        if not any(name.endswith(f".{DESCRIPTION}") for name in kwargs.get("state_dict", ())):
            return stock(*args, **kwargs)
        options = kwargs.get("load_config")
        if options is None or not isinstance(chosen := options.hf_quantizer, Quantizer | None):
            raise ValueError("This checkpoint was quantised by imbrex, and cannot be loaded in this way")
        if chosen is not None and chosen.pre_quantized:
            results = stock(*args, **kwargs)
        else:
            reader = Quantizer(QuantizationConfig(), pre_quantized=True)  # type: ignore[arg-type]
            conversions = [*(options.weight_mapping or ()), *reader.get_weight_conversions()]
            kwargs["load_config"] = replace(options, hf_quantizer=reader, weight_mapping=conversions)
            results = stock(*args, **kwargs)
            if chosen is None:
                reader.postprocess_model(kwargs["model"])
        _check_none_was_dropped(results[0], kwargs["model"])
        return results

    return convert_and_load


def _check_none_was_dropped(report: Any, model: Any) -> None:
    """Raises where Transformers would go on to initialise a quantised layer at random."""
    dropped = [name for name, found, _ in report.mismatched_keys if tuple(found) == PLACEHOLDER_SHAPE]
    if dropped:
        raise RuntimeError(f"The quantised weights of {sorted(dropped)} do not fit a {type(model).__name__}")


def connect(modeling: Any) -> None:
    register_quantization_config(METHOD)(_RegisteredConfig)
    register_quantizer(METHOD)(Quantizer)
    modeling.PreTrainedModel.save_pretrained = _saving(modeling.PreTrainedModel.save_pretrained)
    modeling.convert_and_load_state_dict_in_model = _loading(modeling.convert_and_load_state_dict_in_model)
