"""Implements `imbrex check`, which tries the options on a Transformers model."""

import argparse

import torch
from tqdm import tqdm

from imbrex._check.inference import InferenceComparison
from imbrex._cli.check.advice import INT8
from imbrex._cli.check.batches import OWN_BATCH, inference_batch_for
from imbrex._cli.check.inference_advice import InferenceAdvice
from imbrex._cli.check.loading import Source
from imbrex._cli.check.preparing import announce, as_used
from imbrex._cli.check.training import TrainingCheck
from imbrex._cli.check.units import gigabytes
from imbrex._cli.errors import UsageError, cause_of, is_out_of_memory
from imbrex._runtime.native import native

_ONLY_FOR_TRAINING = "checkpointing", "samples", "layers", "loss"


def _check_inference(source: Source, args: argparse.Namespace) -> bool:
    """Prints the advice, and returns whether the results agree."""
    weights, free = 4 * source.skeleton.num_parameters(), native.free_memory_bytes()
    if weights > free and not source.is_quantized:
        raise UsageError(
            f"--inference loads all {gigabytes(weights)} of float32 weights, but {gigabytes(free)} is free"
        )
    batch = inference_batch_for(source.skeleton, args.model, args.batch, args.length, args.texts)
    model = source.load()
    activity = f"generation, with {batch['max_new_tokens']} new tokens" if model.can_generate() else "encoding"
    announce(model, batch, args, f"This checks {activity}.")
    comparison = InferenceComparison(as_used(model, args), batch, args.precision)
    # int8 is tried on any CPU, since decoding gains from reading narrower weights even with no int8 instructions.
    options = [{}, *[INT8] * (args.precision in (None, "highest", "bf16"))]
    with tqdm(
        total=comparison.runs_for(options), desc="Trying the options", unit="run", leave=False, disable=None
    ) as bar:
        advice = InferenceAdvice(options, comparison.reports(options, bar.update))
    print(advice)
    return advice.report.agrees


def run(args: argparse.Namespace) -> int:
    for flag in _ONLY_FOR_TRAINING:
        if args.inference and getattr(args, flag):
            raise UsageError(f"--{flag} is for training, and does not go with --inference")
    torch.manual_seed(0)
    source = Source(args.model)
    try:
        agrees = _check_inference(source, args) if args.inference else TrainingCheck(source, args).run()
    except Exception as error:  # A model may refuse a batch with any exception.
        if isinstance(error, UsageError | ModuleNotFoundError) or is_out_of_memory(error):
            raise
        raise UsageError(
            f"a step on {args.texts or 'a made-up batch'} failed ({cause_of(error)}). {OWN_BATCH}"
        ) from error
    return 0 if agrees else 1
