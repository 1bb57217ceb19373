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

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import Mxfp4Config, QuantizationConfigMixin

from imbrex._ops.quantized_format import MXFP4
from imbrex._quantize import checkpoint
from imbrex._quantize.config import METHOD, QuantizationConfig
from imbrex._quantize.entries import BLOCKS, DESCRIPTION, PLACEHOLDER_SHAPE, SCALES
from imbrex._quantize.layer import adopt, quantized_layers
from imbrex._quantize.mxfp4_guard import refuse_training_around_mxfp4
from imbrex._quantize.quantizer import FILE_KEY, REFUSAL, Quantizer
from imbrex._quantize.selection import Place
from imbrex._quantize.weight import QuantizedWeight
from imbrex._runtime.native import IS_OFF
from imbrex._runtime.target import CPU, has_cpu_kernels

_KEY = "quantization_config"


class _RegisteredConfig(QuantizationConfig, QuantizationConfigMixin):  # type: ignore[misc]
    """Transformers registers only subclasses of its own class. Its `from_dict` gives the public one."""

    @classmethod
    def from_dict(cls, options: dict[str, Any]) -> QuantizationConfig:  # type: ignore[override]
        return QuantizationConfig.from_dict(options)


def _option(config: Any, name: str) -> Any:
    """Reads a `quantization_config`, which is an object, a dictionary or None."""
    return config.get(name) if isinstance(config, dict) else getattr(config, name, None)


def _form_to_save(model: Any, state: dict[str, Any]) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """Returns the `quantization_config` for a state, and the state as it is saved.

    If only MXFP4 is in it, it gets the published form, which Transformers reads without us.
    """
    stems = [name.removesuffix(BLOCKS) for name in state if name.endswith(BLOCKS)]
    if bits := [int(state[stem + DESCRIPTION][1]) for stem in stems if stem + DESCRIPTION in state]:
        return {"quant_method": METHOD, "bits": min(bits)}, state
    if not (in_mxfp4 := {stem for stem in stems if stem + SCALES in state and stem in state}):
        return None, state
    modules = {name.rpartition(".")[0] for name, weight in model.named_parameters() if weight.dim() > 1}
    others = sorted(modules - {stem.rpartition(".")[0] for stem in in_mxfp4})
    published = {name: entry for name, entry in state.items() if name not in in_mxfp4}
    return {"quant_method": MXFP4, "modules_to_not_convert": others}, published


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
        settings, state = vars(self.config), call.arguments.get("state_dict")
        before = settings.get(_KEY)
        if _option(before, "quant_method") not in (None, METHOD):
            return stock(self, *args, **kwargs)
        if state is None and any(layer.storages_to_save() for layer in quantized_layers(self)):
            state = self.state_dict()
        options, state = _form_to_save(self, state or {})
        if options is None and before is None:
            return stock(self, *args, **kwargs)
        settings.pop(_KEY, None)  # A configuration that was read from a quantised folder has one of ours.
        if options is not None:
            settings[_KEY], call.arguments["state_dict"] = options, state
            call.arguments["save_original_format"] = False  # That form may join or permute the weights.
        try:
            result = stock(*call.args, **call.kwargs)
        finally:
            settings.pop(_KEY, None)
            if before is not None:
                settings[_KEY] = before
        is_writer = getattr(self, "should_save_on_this_rank", bool)(call.arguments.get("is_main_process", True))
        if _option(options, "quant_method") == METHOD and is_writer:
            _refuse_other_readers(Path(call.arguments["save_directory"]) / "config.json")
        return result

    return save_pretrained


def _reads_mxfp4(saved: Any, given: Any, device_map: Any) -> bool:
    """Says whether we read a checkpoint in place of Transformers' quantiser for MXFP4, which widens it on a CPU."""
    if _option(saved, "quant_method") != MXFP4 or _option(saved, "dequantize"):
        return False
    if isinstance(given, QuantizationConfig):
        return True
    if (
        IS_OFF
        or not has_cpu_kernels(CPU)
        or not (given is None or (isinstance(given, Mxfp4Config) and not given.dequantize))
    ):
        return False
    if isinstance(device_map, dict):
        return all(str(place) == "cpu" for place in device_map.values())
    return not torch.accelerator.is_available()


def _choosing(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the step that picks a quantiser. It is shown an MXFP4 checkpoint as an ordinary one."""

    @wraps(stock)
    def get_hf_quantizer(config: Any, quantization_config: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
        if _reads_mxfp4(getattr(config, _KEY, None), quantization_config, device_map):
            delattr(config, _KEY)
            if not isinstance(quantization_config, QuantizationConfig):
                quantization_config = None
        return stock(config, quantization_config, device_map, *args, **kwargs)

    return get_hf_quantizer


def _loading(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the step that sees a checkpoint's entries. Blocks load even where no configuration names them.

    That is so in older folders, and where the caller passes a configuration of their own.
    """

    @wraps(stock)
    def convert_and_load(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        model, state, options = given["model"], given["state_dict"], given.get("load_config")
        if options is None or not isinstance(chosen := options.hf_quantizer, Quantizer | None):
            if any(
                name.endswith(f".weight{DESCRIPTION}") and name.replace(DESCRIPTION, BLOCKS) in state for name in state
            ):
                raise ValueError("This checkpoint was quantised by imbrex, and cannot be loaded in this way")
            return stock(*args, **kwargs)
        weights = checkpoint.quantized_weights(model, state, options.weight_mapping or [])
        if chosen is None and not weights:
            return stock(*args, **kwargs)
        state = checkpoint.with_entries_joined(state, weights)
        conversions = checkpoint.conversions_that_spare(weights, options.weight_mapping or [])
        if chosen is not None and chosen.places:
            state = checkpoint.read_in_passing(model, state, conversions, chosen.safetensors_files, chosen.places)
        given.update(state_dict=state, load_config=replace(options, weight_mapping=conversions))
        results = stock(**given)
        _check_none_was_dropped(results[0], model)
        _adopt_loaded(model, results[0].missing_keys)
        if chosen is None:
            refuse_training_around_mxfp4(model)
        return results

    return convert_and_load


def _adopt_loaded(model: Any, missing: set[str]) -> None:
    """Freezes the quantised weights, which the loader has made trainable, and ties them before it does."""
    for pair in getattr(model, "all_tied_weights_keys", {}).items():
        for target, source in pair, pair[::-1]:
            if target in missing and isinstance(weight := Place.of(model, source).weight, QuantizedWeight):
                setattr(*Place.of(model, target), weight)
    for weight in model.parameters():
        if isinstance(weight, QuantizedWeight):
            weight.requires_grad_(False)
    adopt(model.modules())


def _check_none_was_dropped(report: Any, model: Any) -> None:
    """Raises where Transformers would go on to initialise a quantised layer at random."""
    dropped = [name for name, found, _ in report.mismatched_keys if tuple(found) == PLACEHOLDER_SHAPE]
    if dropped:
        raise RuntimeError(f"The quantised weights of {sorted(dropped)} do not fit a {type(model).__name__}")


def connect(modeling: Any) -> None:
    register_quantization_config(METHOD)(_RegisteredConfig)
    register_quantizer(METHOD)(Quantizer)
    modeling.PreTrainedModel.save_pretrained = _saving(modeling.PreTrainedModel.save_pretrained)
    modeling.get_hf_quantizer = _choosing(modeling.get_hf_quantizer)
    modeling.convert_and_load_state_dict_in_model = _loading(modeling.convert_and_load_state_dict_in_model)
