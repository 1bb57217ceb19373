"""Trains with imbrex, and with stock PyTorch if they are to be compared, and reports on both."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging

from imbrex._cli.errors import UsageError
from imbrex._cli.train import checkpoint
from imbrex._cli.train.checkpoint import Record, Settings
from imbrex._cli.train.checkpointer import Checkpointer, machine, share_unreadable
from imbrex._cli.train.data import Dataset
from imbrex._cli.train.recipe import Recipe, model_of, new_model
from imbrex._cli.train.trainer import Result, Trainer, rank_and_ranks
from imbrex._runtime.native import matmul_precision, target


def _say(text: str) -> None:
    if rank_and_ranks()[0] == 0:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextmanager
def _without_transformers_bars() -> Iterator[None]:
    were_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        if were_on:
            logging.enable_progress_bar()  # type: ignore[no-untyped-call]


def _resumed(data: Dataset, settings: Settings, out: Path, record: Record) -> Trainer:
    try:
        trainer = Trainer(model_of(record.config), Recipe(**record.recipe), data, settings, with_imbrex=True)
        trainer.restore(record.progress, checkpoint.read_tensors(out))
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"{out / checkpoint.STATE} does not fit its model: {error}") from error
    data.unreadable = set(record.unreadable)
    _say(f"going on from step {record.progress.step:,} of {trainer.steps:,}")
    if record.machine != machine():
        _say(f"it was saved with {record.machine}, so its last bits may differ from an unbroken run's")
    return trainer


def _with_imbrex(data: Dataset, settings: Settings, out: Path | None, record: Record | None) -> Result:
    if out and record:
        trainer = _resumed(data, settings, out, record)
    else:
        trainer = Trainer(*new_model(settings.model, data, settings.seed), data, settings, with_imbrex=True)
    if out is None:
        return trainer.run()
    checkpointer = Checkpointer(out, data.fingerprint())
    with _without_transformers_bars():
        if trainer.progress.step == trainer.steps:
            checkpointer.save(trainer)  # it may have been killed between its state and its model
        with checkpointer.deferring_interrupts():
            trainer.train(checkpointer.after_step)
    return trainer.run()


def train(data: Dataset, settings: Settings, out: Path | None, record: Record | None, compares: bool) -> dict[str, Any]:
    count, classes = len(data.train.labels), len(data.class_names)
    _say(f"{data.name}: {count:,} training images, {classes} classes, epochs: {settings.epochs}\n{machine()}")
    with matmul_precision(settings.precision):
        results = {"imbrex": _with_imbrex(data, settings, out, record)}
    if compares:
        with matmul_precision("highest"):
            results["stock"] = Trainer(*new_model(settings.model, data, settings.seed), data, settings, False).run()
    share_unreadable(data)

    _say(f"\n{'':8}{'test accuracy':>14}{'images/s':>10}{'seconds':>9}")
    for name, result in results.items():
        accuracy = "no images" if result.test_accuracy is None else f"{result.test_accuracy:.1%}"
        _say(f"{name:8}{accuracy:>14}{result.images_per_second:10,.0f}{result.seconds:9.1f}")
    report = asdict(results["imbrex"]) | {
        "epochs": settings.epochs,
        "precision": settings.precision,
        "target": target(),
        "threads": torch.get_num_threads(),
        "ranks": rank_and_ranks()[1],
        "skipped_images": len(data.unreadable),
    }
    if compares:
        speedup = results["stock"].seconds / results["imbrex"].seconds
        _say(f"\nimbrex ran at {speedup:.2f} times the speed of stock PyTorch.")
        report |= {"stock": asdict(results["stock"]), "speedup": speedup}
    if out:
        _say(f"\nThe model is in {out}.")
    if data.unreadable:
        _say(f"\nSkipped {len(data.unreadable):,} unreadable image{'s' * (len(data.unreadable) > 1)}.")
    return report
