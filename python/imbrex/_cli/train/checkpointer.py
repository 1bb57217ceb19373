"""Decides when a run is saved, and lets an interrupted one finish its step first."""

import json
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch
from torch import distributed

from imbrex._cli.errors import Interrupted
from imbrex._cli.train import run_folder
from imbrex._cli.train.data import Dataset
from imbrex._cli.train.trainer import Trainer, rank_and_ranks, sum_over_ranks
from imbrex._runtime.target import target

_SECONDS_WITHIN_AN_EPOCH = 30
_WORK_PER_SAVE = 20  # Saving then takes at most a twentieth of the time.


def machine() -> str:
    return f"target {target()}, threads: {torch.get_num_threads()}, ranks: {rank_and_ranks()[1]}"


def share_unreadable(data: Dataset) -> None:
    if distributed.is_initialized():
        flags = torch.zeros(len(data.train.labels) + len(data.test.labels), dtype=torch.uint8)
        flags[list(data.unreadable)] = 1
        distributed.all_reduce(flags, distributed.ReduceOp.MAX)
        data.unreadable = set(flags.nonzero().flatten().tolist())


class Checkpointer:
    def __init__(self, folder: Path, fingerprint: str) -> None:
        self._folder, self._fingerprint = folder, fingerprint
        self._saved_at, self._seconds_to_save = time.monotonic(), 0.0
        self._is_asked_to_stop = False

    @contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        """Lets the step finish after Ctrl-C or SIGTERM. A second signal is not deferred."""

        def handle(number: int, frame: object) -> None:
            if self._is_asked_to_stop and not distributed.is_initialized():  # Under torchrun, one Ctrl-C arrives twice.
                raise KeyboardInterrupt
            self._is_asked_to_stop = True

        kinds = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {kind: signal.signal(kind, handle) for kind in kinds}
        try:
            yield
        finally:
            for kind, handler in before.items():
                signal.signal(kind, handler)

    def after_step(self, trainer: Trainer) -> None:
        wait = max(_WORK_PER_SAVE * self._seconds_to_save, 0 if trainer.has_ended_epoch else _SECONDS_WITHIN_AN_EPOCH)
        is_due = rank_and_ranks()[0] == 0 and time.monotonic() - self._saved_at >= wait
        stops, saves = sum_over_ranks(self._is_asked_to_stop, is_due)
        if stops or trainer.progress.step == trainer.steps:
            self.save(trainer)
        elif saves:
            try:
                self.save(trainer)
            except run_folder.InUse as error:  # A later save makes up for this one.
                print(f"imbrex: {error}. Training goes on", file=sys.stderr)
                self._saved_at = time.monotonic()
        if stops:
            raise Interrupted(f"interrupted after step {trainer.progress.step:,}, which is saved. Go on with --resume")

    def save(self, trainer: Trainer) -> None:
        def write_model(folder: Path) -> None:
            trainer.model.save_pretrained(folder, max_shard_size=2**62)
            (folder / "preprocessor_config.json").write_text(json.dumps(trainer.recipe.for_transformers(), indent=2))

        start = time.monotonic()
        share_unreadable(trainer.data)
        if rank_and_ranks()[0] == 0:
            model = json.loads(trainer.model.config.to_json_string(use_diff=False)), asdict(trainer.recipe)
            facts = trainer.settings, trainer.progress, self._fingerprint, machine(), *model
            record = run_folder.Record(*facts, sorted(trainer.data.unreadable))
            run_folder.save(self._folder, record, trainer.tensors(), write_model)
        self._saved_at = time.monotonic()
        self._seconds_to_save = self._saved_at - start
