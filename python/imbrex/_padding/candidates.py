"""Proposes rows to skip, by reading each of a block's inputs as a mask in every way. The analysis decides."""

import weakref
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from imbrex._dispatch.eligibility import FLOATS
from imbrex._dispatch.strides import without_repeats
from imbrex._padding.rows import Padding
from imbrex._runtime.native import is_forced
from imbrex._runtime.target import is_gpu

_LEAST_SHARE = 0.08  # With less padding than this, packing costs more than it saves.


def _seen_keys(mask: Tensor, hiding: float) -> Iterator[Tensor]:
    """Gives [batch, length] flags for the keys that some query sees, for each meaning that the mask could have."""
    values = (mask.view(torch.uint8) if mask.dtype == torch.bool else mask).unsqueeze(1).flatten(1, -2)
    lowest, highest = (0, 1) if mask.dtype == torch.bool else map(float, mask.aminmax())
    if lowest <= hiding:
        yield values.amax(1) > hiding
    elif (lowest, highest) == (0, 1):
        yield values.amax(1) != 0
        yield values.amin(1) == 0


def _skippable(mask: Tensor, hiding: float) -> Iterator[Tensor]:
    """Gives [batch, length] flags, for a mask whose first axis is the batch and whose last is the keys."""
    for is_real in _seen_keys(without_repeats(mask.detach()), hiding):
        is_real = is_real.expand(len(mask), mask.shape[-1])
        if is_real.all() or not is_real.any(1).all():
            continue
        is_live = is_real.clone()
        is_live[:, :-1] |= is_real[:, 1:]  # The last of the left padding predicts the first real token.
        least = 0 if is_forced() else _LEAST_SHARE * is_live.numel()
        if (~is_live).count_nonzero() > least:
            yield ~is_live


def possible_masks(inputs: Sequence[Any]) -> list[tuple[int, int, int]]:
    """Goes by shapes alone. Gives the places of the tokens and of the mask, and the tokens' axis of positions."""
    tensors = [(place, x) for place, x in enumerate(inputs) if type(x) is Tensor and 2 <= x.dim() <= 4 and x.numel()]
    return [
        (place, mask_place, length_axis)
        for place, tokens in tensors
        if tokens.dim() == 3 and tokens.dtype in FLOATS and tokens.is_cpu and not is_gpu(tokens.device)
        for mask_place, mask in tensors
        if mask is not tokens and mask.is_cpu and not mask.dtype.is_complex
        for length_axis in (1, 0)
        if (tokens.shape[1 - length_axis], tokens.shape[length_axis]) == (mask.shape[0], mask.shape[-1])
    ]


class Candidates:
    """Remembers what it has found in each mask, since every layer gets the same ones."""

    def __init__(self, hiding: float) -> None:
        self._hiding = hiding
        self._found: dict[tuple[int, int], tuple[weakref.ref[Tensor], list[Padding]]] = {}

    def in_mask(self, mask: Tensor, length_axis: int) -> Iterator[Padding]:
        """Gives the paddings one at a time, since the first is usually taken."""
        if (key := (id(mask), length_axis)) not in self._found or self._found[key][0]() is not mask:
            self._found[key] = weakref.ref(mask), []
        found = self._found[key][1]
        yield from found
        for flags in islice(_skippable(mask, self._hiding), len(found), None):
            found.append(Padding(flags if length_axis else flags.T.contiguous(), length_axis))
            yield found[-1]
