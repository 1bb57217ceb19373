"""`imbrex check`."""

import argparse
import inspect
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import imbrex
from imbrex._cli.errors import UsageError


def _load(name: str) -> Any:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UsageError(f"{name} is not a folder")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        return kind.from_pretrained(name, dtype=torch.float32)
    except Exception as error:  # the hub, the configuration and each format of weights have their own kinds
        raise UsageError(f"{name} cannot be loaded: {str(error).strip().splitlines()[0]}") from error


def _texts(config: Any, count: int, length: int) -> dict[str, Tensor]:
    """Random tokens, with lengths from the full one down to a quarter of it."""
    length = min(length, getattr(config, "max_position_embeddings", length + 2) - 2)  # RoBERTa's start at 2
    mask = torch.arange(length) < torch.linspace(length, length / 4, count)[:, None]
    ids = torch.randint(config.vocab_size, (count, length))
    return {"input_ids": ids, "attention_mask": mask.long()}


def _inputs(model: Any, count: int, length: int) -> dict[str, Tensor]:
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        return _texts(config.get_text_config(), count, length)
    if name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return {name: torch.randn(count, getattr(config, "num_channels", 3), *sides)}
    if name == "input_values":
        return {name: torch.randn(count, 16_000)}
    if name == "input_features" and hasattr(config, "max_source_positions"):
        return {name: torch.randn(count, config.num_mel_bins, 2 * config.max_source_positions)}
    raise UsageError(f"the command cannot make up this model's {name}. Call imbrex.check(model, batch) from Python")


def _labels(model: Any, inputs: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    kind, config = type(model).__name__, model.config
    classifies = kind.endswith(("ForSequenceClassification", "ForImageClassification")) and config.num_labels > 1
    if classifies and config.problem_type in (None, "single_label_classification"):
        return {"labels": torch.randint(config.num_labels, (count,))}
    if kind.endswith(("LM", "LMHeadModel", "ForConditionalGeneration")):
        texts = inputs if "input_ids" in inputs else _texts(config.get_text_config(), count, 32)
        return {"labels": texts["input_ids"].masked_fill(texts["attention_mask"] == 0, -100)}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        return {"decoder_input_ids": _texts(config.get_text_config(), count, 32)["input_ids"]}
    return {}


def _loss(output: Any) -> Tensor:
    """For a model with no loss of its own, the distance of its first output from fixed random values."""
    loss: Tensor | None = output.get("loss")
    if loss is not None:
        return loss
    goal = torch.randn(output[0].shape, generator=torch.Generator().manual_seed(0))
    return torch.square(output[0] - goal).mean()


def run(args: argparse.Namespace) -> int:
    torch.manual_seed(0)
    model = _load(args.model)
    inputs = _inputs(model, args.batch, args.length)
    batch = inputs | _labels(model, inputs, args.batch)
    shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in batch.items())
    print(f"{type(model).__name__} on random {shapes}\n", flush=True)
    try:
        report = imbrex.check(model, batch, _loss)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"the model refused that batch ({error}). Call imbrex.check(model, batch) from Python"
        ) from error
    print(report)
    return 0 if report.agrees else 1
