"""Makes it an error for a gradient to reach a skipped row, as it does if the caller breaks the promise."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import FLOATS
from imbrex._padding.marks import DIFFERS, Shadows, has
from imbrex._padding.rows import nonzero_rows


def _check(number: int, marks: Tensor, is_diverted: Callable[[], bool], gradients: tuple[Tensor | None, ...]) -> None:
    gradient = gradients[number]
    if gradient is None or compat.is_functorch_wrapped(gradient) or compat.is_legacy_batched(gradient):
        return
    if is_diverted() or not gradient.dim():
        return
    is_skipped = has(marks, DIFFERS).any(-1)
    is_reached = nonzero_rows.constant(gradient) > 0 if gradient.dtype in FLOATS else gradient.any(-1)
    # An overflow may spread to skipped rows too, and is left for a loss scaler to find in the others.
    if (is_reached & is_skipped).any() and (gradient.isfinite().all(-1) | is_skipped).all():
        raise RuntimeError(
            "A gradient has reached a padded position that imbrex did not compute. Mask the padding in the loss, or"
            " call imbrex.optimize with skip_padding=False."
        )


def guard_gradient(node: Any, number: int, marks: Tensor, is_diverted: Callable[[], bool]) -> None:
    """Guards the result of an autograd node that has this `number`."""
    with suppress(RuntimeError):  # PyTorch 2.11 frees a Function's node with its result. No gradient can come then.
        node.register_prehook(partial(_check, number, marks, is_diverted))


class Guards:
    """Guards the results of blocks, but only where a gradient can enter from outside them.

    A block passes no gradient to the rows that are marked in its input. So a result needs no guard if Python has let go
    of it before autograd has made any node but those of the blocks, which the numbers of the nodes show.
    """

    def __init__(self) -> None:
        # Each result has a weak reference to it, and the arguments of `guard_gradient`.
        self.waiting: list[tuple[weakref.ref[Tensor], Any, int, Tensor, Callable[[], bool]]] = []
        self.next_node = -1  # This was to be the number of the next node when the latest block ended.

    def settle(self, shadows: Shadows) -> None:
        """Guards the waiting results, but for those that have only gone from one block into the next."""
        if not self.waiting:
            return
        kept = set(map(id, shadows.kept())) if compat.next_node_number() == self.next_node else None
        waiting, self.waiting = self.waiting, []
        for result, *arguments in waiting:
            if kept is None or id(result()) in kept:
                guard_gradient(*arguments)  # type: ignore[arg-type]
