"""`imbrex check`."""

import argparse
import inspect
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import imbrex
from imbrex._cli.errors import UsageError, cause_of, is_out_of_memory
from imbrex._tools.check import Report

_CHOICES = 2
_OWN_BATCH = "Call imbrex.check(model, batch) from Python"


def _load(name: str) -> Any:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UsageError(f"{name} is not a folder")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        return kind.from_pretrained(name, dtype=torch.float32)
    except Exception as error:  # the hub, the configuration and each format of weights have their own kinds
        raise UsageError(f"{name} cannot be loaded: {cause_of(error)}") from error


def _texts(config: Any, count: int, length: int) -> dict[str, Tensor]:
    """Random tokens, with lengths from the full one down to a quarter of it."""
    positions = getattr(config, "max_position_embeddings", None) or -1  # which is XLNet's word for no limit
    length = min(length, positions - 2) if positions > 2 else length  # RoBERTa's start at 2
    mask = torch.arange(length) < torch.linspace(length, length / 4, count)[:, None]
    ids = torch.randint(config.vocab_size, (count, length))
    return {"input_ids": ids, "attention_mask": mask.long()}


def _images(config: Any, count: int) -> dict[str, Tensor]:
    size = getattr(config, "image_size", 224)
    sides = (size, size) if isinstance(size, int) else size
    return {"pixel_values": torch.randn(count, getattr(config, "num_channels", 3), *sides)}


def _takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def _inputs(model: Any, count: int, length: int) -> dict[str, Tensor]:
    config, name = model.config, model.main_input_name
    if _takes(model, "return_loss") and hasattr(config, "vision_config"):  # it matches texts with images, as CLIP does
        return _texts(config.get_text_config(), count, length) | _images(config.vision_config, count)
    if type(model).__name__.endswith("ForMultipleChoice"):
        texts = _texts(config, count * _CHOICES, length)
        return {key: tensor.unflatten(0, (count, _CHOICES)) for key, tensor in texts.items()}
    if name == "input_ids":
        return _texts(config.get_text_config(), count, length)
    if name == "pixel_values":
        return _images(getattr(config, "vision_config", config), count)
    if name == "input_values":
        return {name: torch.randn(count, 16_000)}
    if name == "input_features" and hasattr(config, "max_source_positions"):
        return {name: torch.randn(count, config.num_mel_bins, 2 * config.max_source_positions)}
    raise UsageError(f"the command cannot make up this model's {name}. {_OWN_BATCH}")


def _labels(model: Any, inputs: dict[str, Tensor], count: int) -> dict[str, Any]:
    kind, config = type(model).__name__, model.config
    if _takes(model, "return_loss"):
        return {"return_loss": True}
    if kind.endswith("ForMultipleChoice"):
        return {"labels": torch.randint(_CHOICES, (count,))}
    classifies = kind.endswith(("ForSequenceClassification", "ForImageClassification")) and config.num_labels > 1
    if classifies and config.problem_type in (None, "single_label_classification"):
        return {"labels": torch.randint(config.num_labels, (count,))}
    if kind.endswith(("LM", "LMHeadModel", "ForConditionalGeneration")):
        texts = inputs if "input_ids" in inputs else _texts(config.get_text_config(), count, 32)
        return {"labels": texts["input_ids"].masked_fill(texts["attention_mask"] == 0, -100)}
    if _takes(model, "decoder_input_ids"):
        return {"decoder_input_ids": _texts(config.get_text_config(), count, 32)["input_ids"]}
    return {}


def _loss(output: Any) -> Tensor:
    """For a model with no loss of its own, the distance of its first output from fixed random values."""
    loss: Tensor | None = output.get("loss")
    if loss is not None:
        return loss
    goal = torch.randn(output[0].shape, generator=torch.Generator().manual_seed(0))
    return torch.square(output[0] - goal).mean()


def _report(model: Any, args: argparse.Namespace) -> Report:
    inputs = _inputs(model, args.batch, args.length)
    batch = inputs | _labels(model, inputs, args.batch)
    shapes = ", ".join(f"{name} {list(value.shape)}" for name, value in batch.items() if isinstance(value, Tensor))
    print(f"{type(model).__name__} on random {shapes}\n", flush=True)
    return imbrex.check(model, batch, _loss, precision=args.precision)


def run(args: argparse.Namespace) -> int:
    torch.manual_seed(0)
    model = _load(args.model)
    try:
        report = _report(model, args)
    except Exception as error:  # a model refuses a batch in any way that it likes
        if isinstance(error, UsageError) or is_out_of_memory(error):
            raise
        raise UsageError(f"a step on a made-up batch failed ({cause_of(error)}). {_OWN_BATCH}") from error
    print(report)
    return 0 if report.agrees else 1
