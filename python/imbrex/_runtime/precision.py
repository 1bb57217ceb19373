"""The switch for FP8 in linear layers."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


class _Setting:
    gradients = ""  # their format, or nothing while FP8 is off


class _OfThread(threading.local):
    gradients: str | None = None


_setting, _of_thread = _Setting(), _OfThread()


def fp8_gradients() -> str:
    return _setting.gradients if _of_thread.gradients is None else _of_thread.gradients


@contextmanager
def _changed(setting: _Setting | _OfThread, gradients: str) -> Iterator[None]:
    before, setting.gradients = setting.gradients, gradients
    try:
        yield
    finally:
        setting.gradients = before


def fp8_in_this_thread(gradients: str) -> AbstractContextManager[None]:
    return _changed(_of_thread, gradients)


def fp8(gradients: str = "e4m3") -> AbstractContextManager[None]:
    """Inside it, the linear layers of an optimised model or of `imbrex.functional` multiply in FP8 on a Hopper GPU.

    Inputs and weights go to e4m3, and `gradients` to "e4m3" or "e5m2". Other devices keep their usual precision.
    It holds for all threads, since a checkpoint is computed again on one of autograd's.
    """
    if gradients not in ("e4m3", "e5m2"):
        raise ValueError(f"fp8: gradients must be 'e4m3' or 'e5m2', but is {gradients!r}")
    return _changed(_setting, gradients)
