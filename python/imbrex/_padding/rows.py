"""Packs the rows that are computed next to each other, and unpacks them again."""

from typing import Any, NamedTuple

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


class Rows(NamedTuple):
    """The indices that pack the rows of a [batch, length, features] or a [length, batch, features] tensor.

    Packed rows are [1, rows, features], or [rows, features] if they came flat. When they are unpacked, a skipped row
    gets a copy of its sequence's first real one: a value of an ordinary size, and no other sequence's data.
    """

    live: Tensor  # It has the number of each row that is computed.
    positions: Tensor  # It has the index of each of those along the second axis.
    skipped_before: Tensor  # It counts the rows that were left out before each of those.
    places: Tensor  # It has each row's place among the packed ones, or -1.
    sources: Tensor  # It is the same, but has for a skipped row the place of its stand-in.

    def pack(self, x: Tensor) -> Tensor:
        live, places = (self.live, self.places.flatten()) if x.dim() == 2 else (self.live[None], self.places)
        return gather_rows(x, live, live, places)  # type: ignore[no-any-return]

    def unpack(self, x: Tensor) -> Tensor:
        if x.dim() == 2:
            return gather_rows(x, self.sources.flatten(), self.places.flatten(), self.live)  # type: ignore[no-any-return]
        return gather_rows(x, self.sources, self.places, self.live[None])  # type: ignore[no-any-return]

    def pack_table(self, table: Tensor) -> Tensor:
        """Packs a constant of shape [batch, length, features], or [1, length, features] if all sequences share it."""
        indices = (self.positions if table.shape[0] == 1 else self.live)[None]
        return gather_rows(table, indices, indices, self.places)  # type: ignore[no-any-return]

    def skipped_rows(self, packed: Tensor) -> Tensor:
        """Returns what dropout needs to draw the mask of the padded tensor."""
        return self.skipped_before if packed.dim() == 2 else self.skipped_before[None]


class Packing(NamedTuple):
    """What a packed graph takes as its first argument."""

    rows: Rows
    masks: dict[str, Tensor]  # Under these, an unpacked attention's skipped queries see no key, and so cost nothing.


class Padding:
    """Says which rows are skipped."""

    def __init__(self, is_skipped: Tensor, length_axis: int) -> None:
        self.is_skipped = is_skipped
        is_live = ~is_skipped.flatten()
        live = is_live.nonzero().view(-1)
        places = is_live.cumsum(0).mul(is_live).sub(1).view(is_skipped.shape)
        first = places.gather(length_axis, is_skipped.to(torch.uint8).argmin(length_axis, keepdim=True))
        sources = torch.where(is_skipped, first, places).contiguous()
        self.rows = Rows(
            live, live % is_skipped.shape[1], live - torch.arange(len(live), device="cpu"), places, sources
        )
        runs = (is_skipped[:, :-1] > is_skipped[:, 1:]).sum(1) + ~is_skipped[:, 0]
        self.has_holes = int(runs.max()) > 1  # Some skipped row lies between two real ones, along the second axis.


@operator("nonzero_rows(Tensor input) -> Tensor", NAME, is_call=False)
def nonzero_rows(run: Run, input: Tensor) -> Tensor:
    flags = run.empty(input.shape[:-1], dtype=torch.float32)
    run("find_nonzero_rows", input=input, flags=flags)
    return flags
