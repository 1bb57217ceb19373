"""Undoes a run of a graph that has raised an error, so that the block's own code can have its turn.

A graph has no `try` and no `with`. The block may catch the very error that its graph lets through.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

FAILURES = RuntimeError, IndexError, ValueError  # Operators raise these.

_MARK = "imbrex_is_of_graph"


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextmanager
def restoring_autocast() -> Iterator[None]:
    """Leaves the regions of autocast that a graph has entered. Autocast would never drop its cached weights again."""
    depth, dtype, is_enabled = _autocast_depth(), torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
    try:
        yield
    finally:
        for _ in range(_autocast_depth() - depth):
            torch.autocast_decrement_nesting()
        torch.set_autocast_dtype("cpu", dtype)
        torch.set_autocast_enabled("cpu", is_enabled)


@contextmanager
def blame_graph() -> Iterator[None]:
    """Marks an operator's error for `is_of_graph`, and puts PyTorch's state back as it was."""
    generator, has_gradients = torch.get_rng_state(), torch.is_grad_enabled()
    try:
        with restoring_autocast():
            yield
    except FAILURES as error:
        torch.set_rng_state(generator)
        torch.set_grad_enabled(has_gradients)
        setattr(error, _MARK, True)
        raise


def is_of_graph(error: Exception) -> bool:
    return bool(vars(error).pop(_MARK, False))
