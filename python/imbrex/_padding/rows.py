"""Packs the rows that are computed next to each other, and unpacks them again."""

from typing import Any

import torch
from torch import Tensor

from imbrex._dispatch.operator import Gradients, operator
from imbrex._dispatch.run import Run
from imbrex._ops.matmul import as_matrix

NAME = "skip_padding"


def _stock_gather(input: Tensor, sources: Tensor, indices: Tensor, inverse: Tensor) -> Tensor:
    rows = as_matrix(input)[sources].masked_fill(sources.unsqueeze(-1) < 0, 0)
    return torch.where(indices.unsqueeze(-1) < 0, rows.detach(), rows)


@operator(
    "gather_rows(Tensor input, Tensor sources, Tensor indices, Tensor inverse) -> Tensor", NAME, stock=_stock_gather
)
def gather_rows(run: Run, input: Tensor, sources: Tensor, indices: Tensor, inverse: Tensor) -> Tensor:
    """Takes the rows `sources`, and zeros for -1.

    `indices` is the same, but has -1 for the stand-ins, which pass no gradient on. It takes no row twice, and `inverse`
    has the place in it of each of the input's rows, or -1.
    """
    out = run.empty((*sources.shape, *input.shape[-1:]))
    run("gather_rows", input=input, indices=sources, out=out)
    return out


@gather_rows.gradient(lambda ctx, indices, inverse: ctx.save_for_backward(indices, inverse))
def _(ctx: Any, dout: Tensor) -> Gradients:
    indices, inverse = ctx.saved_tensors
    return {"input": gather_rows(dout, inverse, inverse, indices)}


class Padding:
    """Says which rows of a [batch, length, features] or a [length, batch, features] tensor are skipped.

    Packed rows are [1, rows, features], or [rows, features] if they came flat. When they are unpacked, a skipped row
    gets a copy of its sequence's first real one: a value of an ordinary size, and no other sequence's data.
    """

    def __init__(self, is_skipped: Tensor, length_axis: int) -> None:
        self.is_skipped = is_skipped
        is_live = ~is_skipped.flatten()
        self._live = is_live.nonzero().view(-1)
        self._places = is_live.cumsum(0).mul(is_live).sub(1).view(is_skipped.shape)
        first = self._places.gather(length_axis, is_skipped.to(torch.uint8).argmin(length_axis, keepdim=True))
        self._sources = torch.where(is_skipped, first, self._places)
        self._skipped_before = self._live - torch.arange(len(self._live), device="cpu")

    def pack(self, x: Tensor) -> Tensor:
        live, places = (self._live, self._places.flatten()) if x.dim() == 2 else (self._live[None], self._places)
        return gather_rows(x, live, live, places)  # type: ignore[no-any-return]

    def unpack(self, x: Tensor) -> Tensor:
        if x.dim() == 2:
            return gather_rows(x, self._sources.flatten(), self._places.flatten(), self._live)  # type: ignore[no-any-return]
        return gather_rows(x, self._sources, self._places, self._live[None])  # type: ignore[no-any-return]

    def skipped_rows(self, packed: Tensor) -> Tensor:
        """Counts the rows that were left out before each packed one, so that dropout can draw the padded mask."""
        return self._skipped_before.view(packed.shape[:-1])


@operator("nonzero_rows(Tensor input) -> Tensor", NAME, is_call=False)
def nonzero_rows(run: Run, input: Tensor) -> Tensor:
    flags = run.empty(input.shape[:-1], dtype=torch.float32)
    run("find_nonzero_rows", input=input, flags=flags)
    return flags
