"""Makes up a batch and a loss for a Transformers model."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from imbrex._check.inference_tasks import NEW_TOKENS
from imbrex._cli.check.tokenizing import load_tokenizer, tokenised
from imbrex._cli.errors import UsageError

_CHOICES = 2
OWN_BATCH = "Call imbrex.check(model, batch) from Python"


@dataclass(frozen=True)
class Batches:
    """Holds the batches that stand for an epoch. Made-up ones are one and the same."""

    typical: dict[str, Any]  # Steps are timed on it.
    longest: dict[str, Any]  # It sets the peak memory.
    samples: int | None = None  # The user's file has so many.


def _within_limit(config: Any, length: int) -> int:
    positions = getattr(config, "max_position_embeddings", None) or -1  # XLNet also writes -1 for no limit.
    return min(length, positions - 2) if positions > 2 else length  # RoBERTa's positions start at 2.


def _texts(config: Any, count: int, length: int) -> dict[str, Tensor]:
    """Returns random tokens, with lengths from the full one down to a quarter of it."""
    length = _within_limit(config, length)
    mask = torch.arange(length) < torch.linspace(length, length / 4, count)[:, None]
    ids = torch.randint(config.vocab_size, (count, length)).masked_fill(~mask, max(0, config.pad_token_id))
    return {"input_ids": ids, "attention_mask": mask.long()}


def _images(config: Any, count: int) -> dict[str, Tensor]:
    size = getattr(config, "image_size", 224)
    sides = (size, size) if isinstance(size, int) else size
    return {"pixel_values": torch.randn(count, getattr(config, "num_channels", 3), *sides)}


def _takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def _inputs(model: Any, count: int, length: int) -> dict[str, Tensor]:
    config, name = model.config, model.main_input_name
    # Such a model matches texts with images, as CLIP does.
    if _takes(model, "return_loss") and hasattr(config, "vision_config"):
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
    raise UsageError(f"the command cannot make up this model's {name}. {OWN_BATCH}")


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


def batches_for(model: Any, name: str, count: int, length: int, texts: Path | None) -> Batches:
    config, tokenizer = model.config.get_text_config(), None if texts is None else load_tokenizer(name)
    # A decoder's classifier finds each text's end by the padding token, which GPT-2 and Llama leave to the user.
    config.pad_token_id = (getattr(config, "pad_token_id", None) if tokenizer is None else tokenizer.pad_token_id) or 0
    inputs = _inputs(model, count, length)
    if texts is None:
        batch = inputs | _labels(model, inputs, count)
        return Batches(typical=batch, longest=batch)
    if set(inputs) != {"input_ids", "attention_mask"} or inputs["input_ids"].dim() != 2:
        raise UsageError(f"--texts is for a model that takes one text. {OWN_BATCH}")
    found = tokenised(texts, tokenizer, count, _within_limit(config, length))
    typical, longest = (each | _labels(model, each, count) for each in (found.typical, found.longest))
    return Batches(typical, longest, found.samples)


def inference_batch_for(model: Any, name: str, count: int, length: int, texts: Path | None) -> dict[str, Any]:
    """Returns a batch with no labels. Prompts leave room for the new tokens within the model's positions."""
    if not model.can_generate():
        batch = batches_for(model, name, count, length, texts).typical
        return {key: value for key, value in batch.items() if key not in ("labels", "return_loss")}
    config = model.config.get_text_config()
    new_tokens = max(2, _within_limit(config, 2 * NEW_TOKENS) // 2)
    batch = batches_for(model, name, count, _within_limit(config, length + new_tokens) - new_tokens, texts).typical
    prompts = {key: value for key, value in batch.items() if key not in ("labels", "decoder_input_ids")}
    if "attention_mask" in prompts and not model.config.is_encoder_decoder:  # A decoder's padding goes on the left.
        order = prompts["attention_mask"].argsort(dim=1, stable=True)
        prompts = {key: value.gather(1, order) for key, value in prompts.items()}
    return prompts | {"max_new_tokens": new_tokens, "pad_token_id": config.pad_token_id}


def loss_of(output: Any, mask: Tensor | None) -> Tensor:
    """Returns the model's own loss, or else the distance of its first output from random values at real tokens."""
    loss: Tensor | None = output.get("loss")
    if loss is not None:
        return loss
    result = output[0]
    distance: Tensor = torch.square(result - torch.randn(result.shape, generator=torch.Generator().manual_seed(0)))
    return (distance[mask.bool()] if mask is not None and result.shape[:-1] == mask.shape else distance).mean()
