"""Proposes rows to skip, by reading each of a block's inputs as a mask in every way. The analysis decides."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from imbrex._dispatch.eligibility import FLOATS
from imbrex._dispatch.strides import without_repeats
from imbrex._padding.flow import LOWEST_VISIBLE
from imbrex._padding.marks import any_along
from imbrex._padding.rows import Padding
from imbrex._runtime.native import is_forced
from imbrex._runtime.target import is_gpu

_LEAST_SHARE = 0.08  # With less padding than this, packing costs more than it saves.


def _ways_to_see(mask: Tensor) -> list[Tensor]:
    """Returns flags for the keys that are seen, for each meaning that the mask's values could have."""
    if mask.dtype != torch.bool:
        lowest, highest = map(float, mask.aminmax())
        if lowest <= LOWEST_VISIBLE:
            return [mask > LOWEST_VISIBLE]
        if (lowest, highest) != (0, 1):
            return []
    return [mask.bool(), ~mask.bool()]


def _skippable(mask: Tensor) -> Iterator[Tensor]:
    """Gives [batch, length] flags, for a mask whose first axis is the batch and whose last is the keys."""
    for visible in _ways_to_see(without_repeats(mask.detach())):
        is_real = any_along(visible, [*range(1, mask.dim() - 1)]).flatten(1) if mask.dim() > 2 else visible
        is_real = is_real.expand(len(mask), mask.shape[-1])
        if not is_real.any(1).all():
            continue
        is_live = is_real.clone()
        is_live[:, :-1] |= is_real[:, 1:]  # The last of the left padding predicts the first real token.
        least = 0 if is_forced() else _LEAST_SHARE * is_live.numel()
        if (~is_live).count_nonzero() > least:
            yield ~is_live


class Candidates:
    """Remembers what it has found in each mask, since every layer gets the same ones."""

    def __init__(self) -> None:
        self._of_mask = WeakIdKeyDictionary()

    def _paddings(self, mask: Tensor, length_axis: int) -> list[Padding]:
        found = self._of_mask.setdefault(mask, {})
        if length_axis not in found:
            flags = [each if length_axis else each.T.contiguous() for each in _skippable(mask)]
            found[length_axis] = [Padding(each, length_axis) for each in flags]
        return found[length_axis]  # type: ignore[no-any-return]

    def of(self, inputs: Sequence[Any]) -> Iterator[tuple[int, Padding]]:
        """Gives the place of the input that may be the tokens, and their padding."""
        tensors = [
            (place, x) for place, x in enumerate(inputs) if type(x) is Tensor and 2 <= x.dim() <= 4 and x.numel()
        ]
        for place, tokens in tensors:
            if tokens.dim() != 3 or tokens.dtype not in FLOATS or not tokens.is_cpu or is_gpu(tokens.device):
                continue
            for _, mask in tensors:
                rows = (len(mask), mask.shape[-1])
                for length_axis, shape in (1, rows), (0, rows[::-1]):
                    if mask is not tokens and mask.is_cpu and not mask.is_complex() and tokens.shape[:2] == shape:
                        yield from ((place, padding) for padding in self._paddings(mask, length_axis))
