"""Tells imbrex's `TorchFunctionMode`s from the caller's, and shows an observing one the calls that bypass PyTorch."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from imbrex import _torch_compat as compat


class OwnMode(TorchFunctionMode):
    """The base of imbrex's modes."""


class Observer(OwnMode):
    """A mode that has to see every use of some tensors. PyTorch shows it stock's calls, and imbrex shows it its own."""

    def watches(self, values: Any) -> bool:
        """Says whether any tensor in these nested values is one of those."""
        raise NotImplementedError


def active_modes() -> list[Any]:
    """Returns the stack of modes from the bottom. The top one sees a call first."""
    return [compat.mode_at(index) for index in range(compat.mode_count())]


def callers_modes() -> list[Any]:
    """Returns the modes that may change what a call does. That of `torch.set_default_device` only places tensors."""
    return [mode for mode in active_modes() if not isinstance(mode, (OwnMode, compat.DefaultDeviceMode))]


def active_observer() -> Observer | None:
    return next((mode for mode in active_modes() if isinstance(mode, Observer)), None)


def announce_read(reader: str, values: Any) -> None:
    """Tells the observer, if there is one, that code which it cannot see is about to read these nested values."""
    if active_observer() is not None:

        def read(*tensors: Tensor) -> None:
            pass

        read.__name__ = reader
        handle_torch_function(read, (), *(leaf for leaf in compat.tree_leaves(values) if isinstance(leaf, Tensor)))
