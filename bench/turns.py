"""Lets contestants take their steps in turn, each in its own process, so that ratios hold while the machine drifts."""

import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

QUIET = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}  # These are arguments of a trainer.


def train_in_turns(trainer: Any, referee: Connection, describe: Callable[[float, float], Any]) -> None:
    """Takes each step when the referee asks, and answers with what `describe` makes of its start and end times."""
    import transformers

    class TakeTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            referee.recv()
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            referee.send(describe(self.start, time.perf_counter()))

    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(TakeTurns())
    referee.send(None)
    trainer.train()


def start(train: Callable[..., None], *arguments: Any) -> Callable[[], Any]:
    """Runs `train(*arguments, referee)` in a new process. Returns a function that gives it a turn, and its answer."""
    line, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=train, args=(*arguments, theirs), daemon=True).start()
    theirs.close()
    line.recv()

    def turn() -> Any:
        time.sleep(0.25)  # The last contestant's threads are still spinning.
        line.send(None)
        return line.recv()

    return turn
