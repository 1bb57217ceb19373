"""Chooses a model for some data, and how its images are prepared and it is trained."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub.errors import EntryNotFoundError
from torch import Tensor
from transformers.image_processing_base import ImageProcessingMixin

from imbrex._cli.errors import UsageError, cause_of
from imbrex._cli.train.data import Dataset
from imbrex._cli.train.presets import DEFAULT, PRESETS

_GRID = 4  # The default model has so many patches along an image's longer side.
_SIDE_OF_FILES = 64


@dataclass
class Recipe:
    """Says how to prepare images and train. It holds plain values, which a checkpoint keeps."""

    side: int
    channels: int
    pads: bool  # An image is padded to `side` if this is set, and otherwise stretched.
    rescale: float
    mean: list[float]
    deviation: list[float]
    batch: int  # It counts the images of all ranks together.
    peak_rate: float

    def pixels(self, images: Tensor) -> Tensor:
        pixels = images.float() * self.rescale
        if pixels.shape[1] != self.channels:
            pixels = (pixels if pixels.shape[1] == 1 else pixels.mean(1, keepdim=True)).expand(
                -1, self.channels, -1, -1
            )
        pixels = (pixels - torch.tensor(self.mean)[:, None, None]) / torch.tensor(self.deviation)[:, None, None]
        if self.pads or pixels.shape[2:] == (self.side, self.side):
            return F.pad(pixels, (0, self.side - pixels.shape[3], 0, self.side - pixels.shape[2]))
        return F.interpolate(pixels, (self.side, self.side), mode="bilinear", antialias=True)

    def for_transformers(self) -> dict[str, Any]:
        return {
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": self.side, "width": self.side},
            "do_convert_rgb": self.channels == 3,
            "rescale_factor": self.rescale,
            "image_mean": self.mean,
            "image_std": self.deviation,
        }


def model_of(settings: dict[str, Any]) -> Any:
    return transformers.ViTForImageClassification(transformers.ViTConfig(**settings))


def _labels(data: Dataset) -> dict[str, Any]:
    numbered = dict(enumerate(data.class_names))
    return {"id2label": numbered, "label2id": {name: number for number, name in numbered.items()}}


def _rescale(data: Dataset) -> float:
    """Returns the factor that makes white 1."""
    images = data.train.images
    return 1 / (max(images.max().item(), -images.min().item(), 1e-30) if isinstance(images, Tensor) else 255)


def _from_preset(name: str, data: Dataset) -> tuple[Any, Recipe]:
    images, preset = data.train.images, PRESETS[name]
    if name != DEFAULT:
        recipe = Recipe(224, 3, False, _rescale(data), [0.5] * 3, [0.5] * 3, 32, 3e-4)
    elif isinstance(images, Tensor):
        sample, channels = images[:: math.ceil(len(images) / 10_000)].float(), images.shape[1]
        mean, deviation = [sample.mean().item()] * channels, [sample.std().item() or 1.0] * channels
        recipe = Recipe(_GRID * math.ceil(max(images.shape[2:]) / _GRID), channels, True, 1, mean, deviation, 128, 1e-3)
    else:
        recipe = Recipe(_SIDE_OF_FILES, 3, False, _rescale(data), [0.5] * 3, [0.5] * 3, 128, 1e-3)
    settings = {
        "hidden_size": preset.width,
        "num_hidden_layers": preset.layers,
        "num_attention_heads": preset.heads,
        "intermediate_size": preset.inner_width,
        "initializer_range": 0.05 if name == DEFAULT else 0.02,
        "image_size": recipe.side,
        "patch_size": recipe.side // _GRID if name == DEFAULT else 16,
        "num_channels": recipe.channels,
    }
    return model_of(settings | _labels(data)), recipe


def _shards(name: str) -> list[str]:
    """Returns the files that a model's index names, or none if it has no index."""
    index = "model.safetensors.index.json"
    try:
        path = Path(name, index) if Path(name).is_dir() else Path(huggingface_hub.hf_hub_download(name, index))
        return list(json.loads(path.read_bytes())["weight_map"].values())
    except (EntryNotFoundError, FileNotFoundError):
        return []


def _require_safetensors(name: str, settings: dict[str, Any]) -> None:
    """Raises unless all the weights are safetensors. A configuration or an index can name files that are pickles."""
    if (Path(name) / "adapter_config.json").exists():
        raise UsageError(f"{name} holds an adapter: merge it into its model first")
    files = [settings.get("transformers_weights") or "model.safetensors"]
    if not Path(name).is_dir() or files != ["model.safetensors"] or not (Path(name) / files[0]).exists():
        files += _shards(name)
    if not all(file.endswith(".safetensors") for file in files):
        raise UsageError(f"{name} has weights that are not safetensors, and imbrex unpickles nothing")


def _normalisation(name: str, channels: int) -> list[list[float]]:
    try:
        settings = ImageProcessingMixin.get_image_processor_dict(name)[0]
    except OSError:
        settings = {}
    found = [settings.get(key) or 0.5 for key in ("image_mean", "image_std")]
    return [(list(value) if isinstance(value, list) else [value] * channels)[:channels] for value in found]


def _from_pretrained(name: str, data: Dataset) -> tuple[Any, Recipe]:
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or "/" not in name):
        raise UsageError(f"{name} is neither a folder, a Hugging Face name, nor one of {', '.join(PRESETS)}")
    try:
        settings = transformers.PreTrainedConfig.get_config_dict(name)[0]
        if settings.get("model_type") != "vit":
            raise UsageError(f"{name} must be a ViT, but its model_type is {settings.get('model_type')!r}")
        _require_safetensors(name, settings)
        settings |= _labels(data) | {"num_labels": len(data.class_names)}
        config = transformers.ViTConfig(**settings)
        model = transformers.ViTForImageClassification.from_pretrained(
            name, config=config, use_safetensors=True, ignore_mismatched_sizes=True, dtype=torch.float32
        )
        mean, deviation = _normalisation(name, config.num_channels)
    except UsageError:
        raise
    except Exception as error:  # The hub, the configuration and the weights raise their own kinds.
        raise UsageError(f"{name} cannot be loaded: {cause_of(error)}") from error
    sides = {config.image_size} if isinstance(config.image_size, int) else set(config.image_size)
    if len(sides) > 1:
        raise UsageError(f"{name} must take square images, but takes {config.image_size}")
    return model, Recipe(sides.pop(), config.num_channels, False, _rescale(data), mean, deviation, 32, 1e-4)


def new_model(name: str, data: Dataset, seed: int) -> tuple[Any, Recipe]:
    torch.manual_seed(seed)
    return _from_preset(name, data) if name in PRESETS else _from_pretrained(name, data)
