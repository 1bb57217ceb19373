"""Implements `imbrex check`, which tries the options on a Transformers model."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

from imbrex._check.comparison import Comparison
from imbrex._check.inference import InferenceComparison
from imbrex._cli.activation_checkpointing import enable_checkpointing
from imbrex._cli.check.advice import INT8, Advice, advise, options_that_apply, steps_for
from imbrex._cli.check.batches import OWN_BATCH, batch_for, inference_batch_for, loss_of
from imbrex._cli.check.inference_advice import InferenceAdvice
from imbrex._cli.errors import UsageError, cause_of, is_out_of_memory


def _load(name: str) -> Any:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UsageError(f"{name} is not a folder")
    if Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists():
        raise UsageError(f"{name} has only adapters. Check their base model, with --lora")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        return kind.from_pretrained(name, dtype=torch.float32)
    except Exception as error:  # The hub, the configuration and each format of weights raise their own kinds.
        raise UsageError(f"{name} cannot be loaded: {cause_of(error)}") from error


def _as_used(model: Any, args: argparse.Namespace) -> Any:
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    if args.checkpointing:
        enable_checkpointing(model)
    if args.lora:
        import peft

        peft.inject_adapter_in_model(peft.LoraConfig(r=args.lora, target_modules="all-linear"), model)
    return model


def _announce(model: Any, batch: dict[str, Any], args: argparse.Namespace, activity: str) -> None:
    shapes = ", ".join(f"{name} {list(value.shape)}" for name, value in batch.items() if isinstance(value, Tensor))
    print(f"{type(model).__name__} on {f'{args.texts}, as' if args.texts else 'random'} {shapes}")
    print(f"{activity}\n", flush=True)


def _inference_advice(model: Any, args: argparse.Namespace) -> InferenceAdvice:
    batch = inference_batch_for(model, args.model, args.batch, args.length, args.texts)
    activity = f"generation, with {batch['max_new_tokens']} new tokens" if model.can_generate() else "encoding"
    _announce(model, batch, args, f"This checks {activity}.")
    comparison = InferenceComparison(_as_used(model, args), batch, args.precision)
    # int8 is tried on any CPU, since decoding gains from reading narrower weights even with no int8 instructions.
    options = [{}, *[INT8] * (args.precision in (None, "highest", "bf16"))]
    with tqdm(
        total=comparison.runs_for(options), desc="Trying the options", unit="run", leave=False, disable=None
    ) as bar:
        return InferenceAdvice(options, comparison.reports(options, bar.update))


def _training_advice(model: Any, args: argparse.Namespace) -> Advice:
    batch = batch_for(model, args.model, args.batch, args.length, args.texts)
    other = "generation" if model.can_generate() else "encoding"
    _announce(model, batch, args, f"This checks a training step. Add --inference to check {other}.")
    loss = partial(loss_of, mask=batch.get("attention_mask"))
    comparison = Comparison(_as_used(model, args), batch, loss, args.precision)
    options = options_that_apply(comparison, "labels" in batch and model.get_output_embeddings() is not None)
    with tqdm(total=steps_for(options), desc="Trying the options", unit="step", leave=False, disable=None) as bar:
        return advise(comparison, options, bar.update)


def run(args: argparse.Namespace) -> int:
    if args.inference and args.checkpointing:
        raise UsageError("--checkpointing is for training, and does not go with --inference")
    torch.manual_seed(0)
    model = _load(args.model)
    try:
        advice = _inference_advice(model, args) if args.inference else _training_advice(model, args)
    except Exception as error:  # A model may refuse a batch with any exception.
        if isinstance(error, UsageError | ModuleNotFoundError) or is_out_of_memory(error):
            raise
        raise UsageError(
            f"a step on {args.texts or 'a made-up batch'} failed ({cause_of(error)}). {OWN_BATCH}"
        ) from error
    print(advice)
    return 0 if advice.report.agrees else 1
