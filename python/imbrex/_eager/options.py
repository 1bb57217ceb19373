"""What `optimize` leaves on a module: plain data, which is copied and pickled with it and does not refer back to it."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from imbrex import _torch_compat as compat

KEY = "_imbrex_options"

# What has to be in place before an optimised module is called, also when it was only unpickled.
on_first_use: list[Callable[[], None]] = []


def prepare_first_use() -> None:
    while on_first_use:
        on_first_use.pop()()


@dataclass
class Options:
    precision: str = ""
    is_root: bool = False  # `optimize` was called on it
    defers_logits: bool = False  # it is the output layer under `fuse_loss`
    fuses_loss: bool = False  # it is the root of such a model
    compiler: Callable[..., Any] | None = None  # calls it, if it is a repeated block
    skips_padding: bool = False  # it is a repeated block under `skip_padding`
    padding_state: Any = None  # shared by such blocks and the modules above them
    is_implied: bool = False  # by the compile back end, for the calls that Dynamo leaves out
    implied_at: tuple[int, int] | None = None  # the thread, and the number of its next autograd node
    warned: set[str] = field(default_factory=set)  # shared by a whole model

    def __post_init__(self) -> None:
        prepare_first_use()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, implied_at=None)
        prepare_first_use()

    def has_own_part(self) -> bool:
        """Whether a call of the module needs more than what an outer module has set up."""
        return bool(self.defers_logits or self.compiler or self.padding_state)

    def came_after_forward_pass(self) -> bool:
        """Whether a checkpoint is repeating a call that was made without these options."""
        if self.implied_at is None or (node := compat.running_node()) is None:
            return False
        return threading.get_ident() == self.implied_at[0] and compat.node_number(node) < self.implied_at[1]

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(f"imbrex: {message}", stacklevel=2)


def implied_options() -> Options:
    return Options(is_implied=True, implied_at=(threading.get_ident(), compat.next_node_number()))


class Changes:
    count = 0  # of any module's options


def options_of(module: nn.Module) -> Options | None:
    return vars(module).get(KEY)


def mark(module: nn.Module, options: Options) -> None:
    if not type(module).__module__.startswith("torch.jit"):
        vars(module)[KEY] = options
        Changes.count += 1
