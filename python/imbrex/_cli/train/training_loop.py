"""Trains with imbrex, and with stock PyTorch if they are to be compared, and reports on both."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers.utils import logging

from imbrex._cli.errors import UsageError
from imbrex._cli.train import run_folder
from imbrex._cli.train.checkpointer import Checkpointer, machine, share_unreadable
from imbrex._cli.train.data import DataLost, Dataset
from imbrex._cli.train.recipe import Recipe, model_of, new_model
from imbrex._cli.train.run_folder import Record, Settings
from imbrex._cli.train.trainer import Trainer, rank_and_ranks
from imbrex._runtime.precision import matmul_precision
from imbrex._runtime.target import target

_STEPS_IN_A_TURN = 4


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
        trainer.restore(record.progress, run_folder.read_tensors(out))
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"{out / run_folder.STATE} does not fit its model: {error}") from error
    data.unreadable = set(record.unreadable)
    _say(f"going on from step {record.progress.step:,} of {trainer.steps:,}")
    if record.machine != machine():
        _say(f"it was saved with {record.machine}, so its last bits may differ from an unbroken run's")
    return trainer


def _catch_up(stock: Trainer, step: int) -> None:
    while stock.progress.step < step:
        stock.step()


def _take_steps(ours: Trainer, stock: Trainer | None, checkpointer: Checkpointer | None) -> None:
    """Trains to the end. imbrex and stock take turns, so that whatever else the machine does slows both alike."""
    options: dict[str, Any] = {"unit": "step", "disable": rank_and_ranks()[0] > 0, "mininterval": 0.5}
    name = "imbrex and stock" if stock else "imbrex"
    with tqdm(total=ours.steps, initial=ours.progress.step, desc=name, **options) as bar:
        while ours.progress.step < ours.steps:
            bar.set_postfix_str(f"loss {ours.step():.3f}", refresh=False)
            bar.update()
            if checkpointer:
                checkpointer.after_step(ours)
            if stock and (ours.progress.step % _STEPS_IN_A_TURN == 0 or ours.progress.step == ours.steps):
                _catch_up(stock, ours.progress.step)


def _take_and_save_steps(ours: Trainer, stock: Trainer | None, out: Path) -> None:
    checkpointer = Checkpointer(out, ours.data.fingerprint())
    with _without_transformers_bars():
        if ours.progress.step == ours.steps:
            checkpointer.save(ours)  # The run may have been killed between saving its state and its model.
        try:
            with checkpointer.deferring_interrupts():
                _take_steps(ours, stock, checkpointer)
        except DataLost as error:
            checkpointer.save(ours)
            saved = f"Step {ours.progress.step:,} is saved: go on with --resume once the images are back"
            raise UsageError(f"{error}. {saved}") from error


def _train(ours: Trainer, stock: Trainer | None, out: Path | None) -> float | None:
    """Returns the speed-up, over the steps that the two took in turn if there were any."""
    if stock:
        stock.start()
        _catch_up(stock, ours.progress.step)  # A resumed run starts ahead of stock.
    ours.start()
    is_finished = ours.progress.step == ours.steps
    before = (0, 0) if is_finished or not stock else (stock.progress.seconds, ours.progress.seconds)
    _take_and_save_steps(ours, stock, out) if out else _take_steps(ours, stock, None)
    return (stock.progress.seconds - before[0]) / (ours.progress.seconds - before[1]) if stock else None


def train(data: Dataset, settings: Settings, out: Path | None, record: Record | None, compares: bool) -> dict[str, Any]:
    def new_trainer(with_imbrex: bool) -> Trainer:
        return Trainer(*new_model(settings.model, data, settings.seed), data, settings, with_imbrex)

    count, classes = len(data.train.labels), len(data.class_names)
    _say(f"{data.name}: {count:,} training images, {classes} classes, epochs: {settings.epochs}\n{machine()}")
    ours = _resumed(data, settings, out, record) if out and record else new_trainer(True)
    stock = new_trainer(False) if compares else None
    with matmul_precision("highest"):  # This setting is for stock. An optimised model has a precision of its own.
        speedup = _train(ours, stock, out)
        results = {trainer.name: trainer.result() for trainer in (ours, stock) if trainer}
    share_unreadable(data)

    _say(f"\n{'':8}{'test accuracy':>14}{'images/s':>10}{'seconds':>9}{'+ warm-up':>11}")
    for name, result in results.items():
        accuracy = "no images" if result.test_accuracy is None else f"{result.test_accuracy:.1%}"
        times = f"{result.images_per_second:10,.0f}{result.seconds:9.1f}{result.warm_up_seconds:11.1f}"
        _say(f"{name:8}{accuracy:>14}{times}")
    report = asdict(results["imbrex"]) | {
        "epochs": settings.epochs,
        "precision": settings.precision,
        "target": target(),
        "threads": torch.get_num_threads(),
        "ranks": rank_and_ranks()[1],
        "skipped_images": len(data.unreadable),
    }
    if compares:
        _say(f"\nimbrex's steps ran at {speedup:.2f} times the speed of stock PyTorch's.")
        totals = [result.seconds + result.warm_up_seconds for result in results.values()]
        _say(f"With the warm-up, in which it traces the model once, that is {totals[1] / totals[0]:.2f} times.")
        report |= {"stock": asdict(results["stock"]), "speedup": speedup}
    if out:
        _say(f"\nThe model is in {out}.")
    if data.unreadable:
        _say(f"\nSkipped {len(data.unreadable):,} unreadable image{'s' * (len(data.unreadable) > 1)}.")
    return report
