"""Proposes rows to skip, by reading each of a block's inputs as a mask in every way. The analysis decides."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from imbrex._dispatch.eligibility import FLOATS
from imbrex._dispatch.strides import without_repeats
from imbrex._padding.rows import Padding
from imbrex._runtime.native import is_forced
from imbrex._runtime.target import is_gpu

_LEAST_SHARE = 0.08  # With less padding than this, packing costs more than it saves.


def _seen_keys(mask: Tensor, hiding: float) -> list[Tensor]:
    """Returns [batch, length] flags for the keys that some query sees, for each meaning that the mask could have."""
    values = mask.view(torch.uint8) if mask.dtype == torch.bool else mask
    values = values.unsqueeze(1).flatten(1, -2)
    highest, lowest = values.amax(1), values.amin(1)
    if mask.dtype != torch.bool:
        if float(lowest.min()) <= hiding:
            return [highest > hiding]
        if (float(lowest.min()), float(highest.max())) != (0, 1):
            return []
    return [highest != 0, lowest == 0]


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

    def in_mask(self, mask: Tensor, length_axis: int) -> list[Padding]:
        if (key := (id(mask), length_axis)) not in self._found or self._found[key][0]() is not mask:
            flags = [each if length_axis else each.T.contiguous() for each in _skippable(mask, self._hiding)]
            self._found[key] = weakref.ref(mask), [Padding(each, length_axis) for each in flags]
        return self._found[key][1]
