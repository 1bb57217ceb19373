"""Tells imbrex's `TorchFunctionMode`s from the caller's, and shows an observing one the calls that bypass PyTorch."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, wraps
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, handle_torch_function

from imbrex import _torch_compat as compat
from imbrex._runtime.steps import Step, popping, pushing

_Function = TypeVar("_Function", bound=Callable[..., Any])


class OwnTensor(torch.Tensor):
    """A tensor of such a class reaches imbrex's kernels by itself, so the routing mode passes its calls on."""


class OwnMode(TorchFunctionMode):
    """All of imbrex's function modes derive from this class."""


class Observer(OwnMode):
    """An observer has to see every use of some tensors. PyTorch shows it stock's calls, and imbrex shows it its own."""

    def hear_of(self, reader: str, values: Any) -> None:
        """Learns that `reader` will use the tensors in these nested values, or any tensor if they are None."""
        raise NotImplementedError


class OwnDispatchMode(compat.DispatchMode):  # type: ignore[misc]
    """All of imbrex's dispatch modes derive from this class. They watch calls and change none."""


class PlanRecorder(OwnDispatchMode):
    """The mode that records a plan. It sees every operator, and these calls tell it what it cannot see."""

    def keep(self, tensors: Any) -> None:
        """Is told of nested tensors that the backward pass will read, though autograd has not saved them."""
        raise NotImplementedError

    def keep_input(self, input: Tensor, weights: Sequence[Tensor], precision: str) -> Tensor:
        """Returns what stands for a linear layer's input in the backward pass, since only real data can choose that."""
        raise NotImplementedError

    def draws_so_far(self) -> Any:
        raise NotImplementedError

    def draw_again(self, start: Any, end: Any) -> None:
        """Is told that a checkpoint is about to repeat the random draws between two results of `draws_so_far`."""
        raise NotImplementedError


def active_recorder() -> PlanRecorder | None:
    count = compat.dispatch_mode_count()
    return top if count and isinstance(top := compat.dispatch_mode_at(count - 1), PlanRecorder) else None


def unwatched() -> list[Step]:
    """Returns the step that takes our profile function away, if one is installed. It would slow tracing down."""
    function = sys.getprofile()
    is_ours = type(function) is MethodType and isinstance(function.__self__, OwnDispatchMode)
    return [(partial(sys.setprofile, None), partial(sys.setprofile, function))] if is_ours else []


def active_modes() -> list[Any]:
    """Returns the stack of modes from the bottom. The top one sees a call first."""
    return [*map(compat.mode_at, range(compat.mode_count()))]


# These modes do not change what a call does. That of `torch.set_default_device` only places tensors.
_HARMLESS_MODES = OwnMode, OwnDispatchMode, compat.DefaultDeviceMode


def callers_modes() -> list[Any]:
    """Returns the modes that may change what a call does."""
    modes = map(compat.mode_at, range(compat.mode_count()))
    return [mode for mode in modes if not isinstance(mode, _HARMLESS_MODES)]


@lru_cache(maxsize=64)
def _is_callers(kind: type) -> bool:
    return not issubclass(kind, _HARMLESS_MODES)


def has_callers_mode() -> bool:
    """Says whether any mode, of functions or of dispatch, may change a call. Each block asks, so this is kept cheap."""
    of_functions = map(compat.mode_at, range(compat.mode_count()))
    of_dispatch = map(compat.dispatch_mode_at, range(compat.dispatch_mode_count()))
    return True in map(_is_callers, map(type, (*of_functions, *of_dispatch)))


def active_observer() -> Observer | None:
    return next((mode for mode in active_modes() if isinstance(mode, Observer)), None)


def below_observer() -> tuple[list[Step], list[Step]]:
    """Returns the steps that take the observer off the top of the stack, if it is there, and those that put it back."""
    observers = [mode for mode in active_modes()[-1:] if isinstance(mode, Observer)]
    return [*map(popping, observers)], [*map(pushing, observers)]


def announce_read(reader: str, values: Any) -> None:
    """Tells the observer, if there is one, that code which it cannot see is about to use these nested values."""
    if compat.mode_count() and (observer := active_observer()) is not None:
        observer.hear_of(reader, values)


def observed(function: _Function) -> _Function:
    """Shows a public operator of ours to the observer as one call, just as PyTorch shows it stock's."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not compat.mode_count() or active_observer() is None:
            return function(*args, **kwargs)
        return handle_torch_function(call, (), *args, **kwargs)

    return call  # type: ignore[return-value]
