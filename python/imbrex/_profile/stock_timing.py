"""Times stock PyTorch's operators for a profile, each without the timed calls inside it."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from imbrex._runtime import counters


class Stopwatch:
    def __init__(self) -> None:
        self.start()

    def start(self, *_: Any) -> None:
        self._start, self._timed = time.perf_counter(), counters.thread.timed_seconds

    def own_seconds(self) -> float:
        return time.perf_counter() - self._start - (counters.thread.timed_seconds - self._timed)

    def has_inner_calls(self) -> bool:
        return counters.thread.timed_seconds != self._timed


def timed(stock: Any, function: Callable[..., Any], *args: Any) -> Any:
    watch = Stopwatch()
    result = function(*args)
    name = getattr(stock, "__name__", "__get__")
    # A call with timed calls inside it was routed, and the rest of its time is Python's.
    if not watch.has_inner_calls() and name not in ("__get__", "is_neg"):
        counters.record_stock(name.strip("_"), watch.own_seconds())
    return result


def time_node(node: Any) -> None:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub(r"^.*::|Backward\d*$", "", node.name())).lower()
    watch = Stopwatch()
    node.register_prehook(watch.start)
    node.register_hook(lambda *_: counters.record_stock(name, watch.own_seconds()))


@contextmanager
def timing_optimizers() -> Iterator[None]:
    watch = Stopwatch()

    def stop(optimizer: Any, *_: Any) -> None:
        if not watch.has_inner_calls():  # Otherwise the optimiser is ours, or another profile has timed it.
            counters.record_stock(f"{type(optimizer).__name__}.step", watch.own_seconds())

    with register_optimizer_step_pre_hook(watch.start), register_optimizer_step_post_hook(stop):
        yield
