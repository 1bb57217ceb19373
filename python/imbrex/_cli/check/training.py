"""Checks training: it prints the advice on options, and then the estimate for an epoch."""

import argparse
from dataclasses import replace
from typing import Any

import torch
from tqdm import tqdm

from imbrex._check.memory import bytes_at_rest
from imbrex._cli.activation_checkpointing import name_of_setting
from imbrex._cli.check import trl_loss
from imbrex._cli.check.advice import advise, options_that_apply, steps_for
from imbrex._cli.check.batches import batches_for
from imbrex._cli.check.costs import Choices, costs_of_advice, costs_of_choices
from imbrex._cli.check.depth import Demand, layers_to_load
from imbrex._cli.check.estimate import Estimate
from imbrex._cli.check.job import Job, Shortfall, stored_bytes
from imbrex._cli.check.loading import Source
from imbrex._cli.check.preparing import announce, as_used
from imbrex._quantize import QuantizationConfig
from imbrex._runtime.native import native

_SAMPLES = 1000  # An epoch has so many, unless the user's file or `--samples` says otherwise.


def _bar(activity: str, total: int | None = None) -> Any:
    return tqdm(total=total, desc=activity, unit="step", leave=False, disable=None)


class TrainingCheck:
    def __init__(self, source: Source, args: argparse.Namespace) -> None:
        self._source, self._args = source, args
        self._batches = batches_for(source.skeleton, args.model, args.batch, args.length, args.texts)
        self._uses_trl = trl_loss.is_chosen(source.skeleton, args.loss)
        if self._uses_trl:
            self._batches.typical.update(trl_loss.ARGUMENTS)
            self._batches.longest.update(trl_loss.ARGUMENTS)
        self._bytes_before, self._free_bytes = bytes_at_rest(), native.free_memory_bytes()
        demand = Demand(self._batches.longest, trains_all=not args.lora, uses_trl=self._uses_trl)
        self._layers = layers_to_load(source, demand, self._free_bytes, wanted=args.layers)
        self._shortfall = Shortfall()
        if self._layers is not None:
            self._shortfall = Shortfall.of(source.shorter_skeleton(self._layers), source.skeleton)

    def run(self) -> bool:
        """Returns whether the results agree."""
        self._announce()
        with self._shortfall.sharing_packed_weights():
            return self._advise_and_estimate()

    def _advise_and_estimate(self) -> bool:
        if (found := self._at_full_width()) is None:
            return False
        estimate, choices = found
        if self._args.lora and not self._source.is_quantized and not estimate.has_room_for(estimate.full_width):
            torch.compiler.reset()  # Dynamo's caches may hold the full-width weights, whose room is needed now.
            bytes_at_rest()
            with _bar("Trying 4-bit weights") as bar:
                job = self._job(quantization_config=QuantizationConfig(bits=4), dtype="auto")
                estimate = replace(estimate, four_bits=costs_of_choices(job, choices, bar.update))
        print(f"\n{estimate}")
        return True

    def _announce(self) -> None:
        model, whole = self._source.skeleton, self._source.layers
        other = "generation" if model.can_generate() else "encoding"
        activity = f"This checks a training step. Add --inference to check {other}."
        on_loss = "The loss is that of TRL's SFTTrainer. For the model's own, add --loss own." * self._uses_trl
        on_layers = (
            f"Only {self._layers} of its {whole} layers are loaded, so all times and the estimate are extrapolated.\n"
            "The errors, the profile and the memory above the estimate are those of these layers."
        ) * (self._layers is not None)
        announce(model, self._batches.typical, self._args, activity, on_loss, on_layers)

    def _job(self, **options: Any) -> Job:
        """Loads the model. `options` are for `from_pretrained`."""
        model = self._source.load(self._layers, **options)
        if self._uses_trl:
            trl_loss.add_to(model)
        return Job(as_used(model, self._args), self._batches, self._args.precision, self._shortfall)

    def _at_full_width(self) -> tuple[Estimate, Choices] | None:
        """Prints the advice. Returns None if the results disagree. What it returns holds no weights."""
        args, skeleton, job = self._args, self._source.skeleton, self._job()
        has_token_loss = "labels" in self._batches.typical and skeleton.get_output_embeddings() is not None
        options = options_that_apply(job.comparison, has_token_loss)
        with _bar("Trying the options", steps_for(options)) as bar:
            advice = advise(job, options, bar.update)
        print(advice, flush=True)
        if not advice.report.agrees:
            return None
        switched = not args.checkpointing if skeleton.supports_gradient_checkpointing else None
        choices = Choices(advice.best.options, advice.int8.options if advice.int8 else None, switched)
        with _bar("Estimating an epoch") as bar:
            stock, full_width = costs_of_advice(job, advice, choices, bar.update)
        estimate = Estimate(
            samples=args.samples or self._batches.samples or _SAMPLES,
            batch=args.batch,
            free_bytes=self._free_bytes + self._bytes_before,
            base_bytes=max(self._bytes_before, bytes_at_rest() - stored_bytes(job.stock.model)),
            checkpointing=args.checkpointing,
            setting=name_of_setting(skeleton),
            trains_all=not args.lora,
            stock=stock,
            full_width=full_width,
        )
        return estimate, choices
