"""Implements `imbrex train`, which trains a Vision Transformer."""

import argparse
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from torch import distributed

from imbrex._cli import files
from imbrex._cli.errors import UsageError
from imbrex._cli.train import data, run_folder
from imbrex._cli.train.presets import DEFAULT, PRESETS
from imbrex._cli.train.run_folder import Record, Settings

_DEFAULT_IMAGES = 40_000


@contextmanager
def _ranks() -> Iterator[None]:
    """Joins the other processes if torchrun started this one."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        yield
        return
    distributed.init_process_group("gloo")
    try:
        yield
    finally:
        distributed.destroy_process_group()


def _folder_to_keep(args: argparse.Namespace) -> Path | None:
    named = args.resume if isinstance(args.resume, Path) else None
    if args.resume and not (args.out or named):
        raise UsageError("--resume needs the run's folder: add --out DIR")
    if named and args.out and named.resolve() != args.out.resolve():
        raise UsageError(f"a run goes on in its own folder, but --resume names {named} and --out {args.out}")
    return args.out or named


def _model_name(name: str) -> str:
    return str(Path(name).resolve()) if name not in PRESETS and Path(name).is_dir() else name


def _settings(args: argparse.Namespace, dataset: data.Dataset, record: Record | None) -> Settings:
    folder, model = args.data and str(args.data.resolve()), args.model and _model_name(args.model)
    if record is None:
        most_epochs = 100 if not model or model in PRESETS else 5
        epochs = args.epochs or min(most_epochs, math.ceil(_DEFAULT_IMAGES / len(dataset.train.labels)))
        return Settings(folder, model or DEFAULT, epochs, args.seed or 0, args.precision or "highest")
    for name, value in {"model": model, "epochs": args.epochs, "seed": args.seed, "precision": args.precision}.items():
        if value is not None and value != (before := getattr(record.settings, name)):
            raise UsageError(f"the run was started with --{name} {before}, so it cannot go on with --{name} {value}")
    if record.fingerprint != dataset.fingerprint():
        raise UsageError(f"the images in {dataset.name} are not those that the run was started with")
    return replace(record.settings, data=folder or record.settings.data)


def run(args: argparse.Namespace) -> int:
    is_first_rank, out = os.environ.get("RANK", "0") == "0", _folder_to_keep(args)
    with ExitStack() as stack:
        record = run_folder.read_record(out) if out and args.resume else None
        if out and not args.out and record is None:
            raise UsageError(f"{out} holds no saved run. If it was stopped before its first save, repeat its command")
        folder = args.data or (record and record.settings.data)
        dataset = data.from_folder(Path(folder)) if folder else data.digits()
        settings = _settings(args, dataset, record)
        if out and is_first_rank:
            stack.enter_context(run_folder.claimed(out, bool(args.resume)))
        if args.json and is_first_rank:
            files.check_writable(args.json)

        from imbrex._cli.train.training_loop import (
            train,  # Transformers takes seconds to load, so the checks come first.
        )

        stack.enter_context(_ranks())
        report = train(dataset, settings, out, record, args.compare)
    if args.json and is_first_rank:
        files.write_json(args.json, report)
    return 0
