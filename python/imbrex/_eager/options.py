"""What `optimize` leaves on a module: plain data, which is copied and pickled with it and does not refer back to it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

KEY = "_imbrex_options"

# What has to be in place before an optimised module is called, also when it was only unpickled.
on_first_use: list[Callable[[], None]] = []


@dataclass
class Options:
    precision: str = ""
    is_root: bool = False  # `optimize` was called on it
    defers_logits: bool = False  # it is the output layer under `fuse_loss`
    fuses_loss: bool = False  # it is the root of such a model
    compiler: Callable[..., Any] | None = None  # calls it, if it is a repeated block
    is_implied: bool = False  # by the compile back end, for the calls that Dynamo leaves out
    warned: set[str] = field(default_factory=set)  # shared by a whole model

    def __post_init__(self) -> None:
        while on_first_use:
            on_first_use.pop()()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(f"imbrex: {message}", stacklevel=2)


def options_of(module: nn.Module) -> Options | None:
    return vars(module).get(KEY)


def mark(module: nn.Module, options: Options) -> None:
    if not type(module).__module__.startswith("torch.jit"):
        vars(module)[KEY] = options
