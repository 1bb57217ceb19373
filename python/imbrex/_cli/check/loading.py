"""Loads a Transformers model: whole, with its first layers alone, or as a skeleton, which has shapes and no values."""

import copy
import logging
from pathlib import Path
from typing import Any

import torch
import transformers

from imbrex._cli.errors import UsageError, cause_of

# A configuration counts its layers under these names. Transformers maps a model's own name to the first.
_DEPTHS = "num_hidden_layers", "encoder_layers", "decoder_layers", "num_encoder_layers", "num_decoder_layers"


def _depths(config: Any) -> dict[str, int]:
    text = config.get_text_config()
    return {name: depth for name in _DEPTHS if isinstance(depth := getattr(text, name, None), int)}


def _shortened(config: Any, layers: int | None) -> Any:
    """Copies a configuration, and keeps at most so many layers, also in its lists with an entry for each layer."""
    config = copy.deepcopy(config)
    if layers is not None:
        text, depths = config.get_text_config(), _depths(config)
        for name, value in vars(text).items():
            if "layer" in name and isinstance(value, list | tuple) and len(value) in depths.values():
                vars(text)[name] = value[:layers]
        for name, depth in depths.items():
            setattr(text, name, min(depth, layers))
    return config


def _class_for(config: Any) -> Any:
    """Returns the class that was saved. A decoder whose configuration names none is taken for a language model."""
    if config.architectures:
        return getattr(transformers, config.architectures[0], transformers.AutoModel)
    is_decoder = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_decoder and not is_encoder else transformers.AutoModel


class Source:
    """Makes models from a Hugging Face name or a folder."""

    def __init__(self, name: str) -> None:
        if name.startswith((".", "/", "~")) and not Path(name).is_dir():
            raise UsageError(f"{name} is not a folder")
        if Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists():
            raise UsageError(f"{name} has only adapters. Check their base model, with --lora")
        self.name = name
        try:
            self._config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self._class = _class_for(self._config)
            self.skeleton = self._skeleton_of(None)
        except Exception as error:  # The hub and each configuration raise their own kinds.
            raise self._refusal(error) from error
        self.layers = max(_depths(self._config).values(), default=0)
        self.is_quantized = getattr(self._config, "quantization_config", None) is not None

    def shorter_skeleton(self, layers: int) -> Any | None:
        """Returns None if the model cannot be made smaller that way, as when its layers share their weights."""
        try:
            skeleton = self._skeleton_of(layers)
        except Exception:  # A model whose settings name a later layer may raise anything.
            return None
        return skeleton if skeleton.num_parameters() < self.skeleton.num_parameters() else None

    def load(self, layers: int | None = None, **options: Any) -> Any:
        """Reads only the weights of the layers that are kept. `options` are for `from_pretrained`."""
        verbosity = transformers.logging.get_verbosity()
        if layers is not None:  # Transformers would list each weight that is left out.
            transformers.logging.set_verbosity(logging.ERROR)
        try:
            options = {"config": _shortened(self._config, layers), "dtype": torch.float32, **options}
            model = self._class.from_pretrained(self.name, **options)
        except Exception as error:  # Each format of weights raises its own kinds.
            raise self._refusal(error) from error
        finally:
            transformers.logging.set_verbosity(verbosity)
        # The batches were made for the skeleton, and may have chosen its padding token.
        model.config.get_text_config().pad_token_id = self.skeleton.config.get_text_config().pad_token_id
        return model

    def _skeleton_of(self, layers: int | None) -> Any:
        with torch.device("meta"):
            return getattr(self._class, "from_config", self._class)(_shortened(self._config, layers))

    def _refusal(self, error: Exception) -> UsageError:
        return UsageError(f"{self.name} cannot be loaded: {cause_of(error)}")
