"""Applies the rules to one call after another, and keeps the marks that they give."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from imbrex._dispatch.strides import without_repeats
from imbrex._padding.marks import DIFFERS, ZERO, Read, Shadows, has, no_marks, storage_of
from imbrex._runtime.calls import tensors_in, written_by

Marks = Tensor | Callable[[Tensor], Tensor]  # A function gives them for each of a call's results.
Rule = Callable[..., Marks]

# A mask hides a key by adding this, or less. Scores would have to lie as far apart to show through, and at that size
# float32 rounds them in steps of 8, which leaves a softmax nothing to go by.
HIDING = -1e8
HIDING_IF_PROMISED = -1e4  # Older models add this. Large scores do show through it, so it takes the caller's word.

# A rule fails with one of these on arguments that it does not know.
_RULE_FAILURES = Read, TypeError, ValueError, IndexError, RuntimeError


class Flow:
    """`value_of` gives the values of a tensor with no marks, or None if they cannot be had.

    A mask's value of `hiding` or less is taken to hide a key.
    """

    def __init__(self, hiding: float, value_of: Callable[[Tensor], Tensor | None] = lambda tensor: tensor) -> None:
        self.shadows, self.hiding, self._value_of = Shadows(), hiding, value_of
        self.has_hidden_keys = False  # An attention has hidden marked keys from all its queries.

    def marks(self, value: Any) -> Tensor:
        return self.shadows.read(value) if isinstance(value, Tensor) else no_marks(0)

    def differs(self, value: Any) -> Tensor:
        return has(self.marks(value), DIFFERS)

    def any_differs(self, values: Any) -> bool:
        return any(map(self.shadows.differs_anywhere, tensors_in(values)))

    def require_exact(self, *values: Any) -> None:
        if self.any_differs(values):
            raise Read

    def values(self, value: Any) -> Tensor | None:
        """Returns the values of a mask or a factor, with size one along the axes that it is broadcast along."""
        if type(value) is not Tensor or self.any_differs(value) or (real := self._value_of(value)) is None:
            return None
        if type(real) is not Tensor or not real.is_cpu or storage_of(real) is None:
            return None
        return without_repeats(real.detach())

    def zeros(self, value: Any, may_look: bool) -> Tensor:
        """Finds the elements that end what they multiply. A trained factor does not, since its gradient reads that."""
        values = self.values(value) if may_look and not getattr(value, "requires_grad", True) else None
        return has(self.marks(value), ZERO) if values is None else values == 0

    def plan(self, rule: Rule | None, func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[Any], None]:
        """Looks at a call before it is made, and may raise Read. Returns the function that marks its results."""
        written, operands = written_by(func, args, kwargs), {k: v for k, v in kwargs.items() if k != "out"}
        try:
            if rule is None:
                self.require_exact(args, kwargs)
            marks = no_marks(0) if rule is None else rule(self, *args, **operands)
        except _RULE_FAILURES:
            raise Read(f"`{getattr(func, '__name__', func)}`") from None
        storages = set(map(storage_of, tensors_in((args, kwargs))))

        def mark(results: Any) -> None:
            for tensor in written or tensors_in(results):
                if written or storage_of(tensor) not in storages:
                    self._write_or_spoil(tensor, marks)
                else:
                    self.shadows.note(tensor)

        return mark

    def _write_or_spoil(self, tensor: Tensor, marks: Marks) -> None:
        """It is too late for a rule to fail once its call has been made, so then all of the result is marked."""
        try:
            self.write(tensor, marks if isinstance(marks, Tensor) else marks(tensor))
        except _RULE_FAILURES:
            self.write(tensor, no_marks(0) | DIFFERS)

    def write(self, tensor: Tensor, marks: Tensor) -> None:
        if marks.dim() > 1 and marks.shape[-1] > 1 and torch.equal(rows := marks.amax(-1), marks.amin(-1)):
            marks = rows.unsqueeze(-1)
        self.shadows.write(tensor, marks)
