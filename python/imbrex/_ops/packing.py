"""Packs the real tokens of a padded batch into adjacent rows, and unpacks them with zeros for the padding."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._ops.matmul import as_matrix
from imbrex._ops.operator import operator
from imbrex._ops.run import Run
from imbrex._runtime.native import native

NAME = "skip_padding"


@operator("nonzero_rows(Tensor input) -> Tensor", NAME, stock=lambda x: (x != 0).any(-1).float(), is_call=False)
def nonzero_rows(run: Run, input: Tensor) -> Tensor:
    flags = run.empty(input.shape[:-1], dtype=torch.float32)
    run(native.find_nonzero_rows, input, flags)
    return flags


def check_gradient(gradient: Tensor, is_skipped: Tensor) -> None:
    """An overflow may spread to skipped rows too, and is left for a loss scaler to find in the others."""
    if (nonzero_rows.constant(gradient) * is_skipped).any() and (gradient.isfinite().all(-1) | is_skipped).all():
        raise RuntimeError(
            "A gradient has reached a padded position that imbrex.optimize(skip_padding=True) did not compute. If the"
            " loss reads the padding, set its labels to -100 or mask it when pooling. If the model itself reads padded"
            " positions, as a question-answering head does, leave skip_padding out."
        )


def _stock_gather(input: Tensor, indices: Tensor, inverse: Tensor) -> Tensor:
    return as_matrix(input)[indices].masked_fill(indices.unsqueeze(-1) < 0, 0)


@operator("gather_rows(Tensor input, Tensor indices, Tensor inverse) -> Tensor", NAME, stock=_stock_gather)
def gather_rows(run: Run, input: Tensor, indices: Tensor, inverse: Tensor) -> Tensor:
    """No row is taken twice, and -1 gives zeros. `inverse` has the place of each of the input's rows, or -1."""
    out = run.empty((*indices.shape, *input.shape[-1:]))
    run(native.gather_rows, input, indices, out)
    return out


@gather_rows.gradient(lambda ctx, out, input, *indices: ctx.save_for_backward(*indices))
def _(ctx: Any, dout: Tensor) -> tuple[Tensor]:
    indices, inverse = ctx.saved_tensors
    if type(dout) is Tensor and indices.numel() > inverse.numel():  # a fake tensor has no values to check
        check_gradient(dout, indices < 0)
    return (gather_rows(dout, inverse, indices),)


class Padding(NamedTuple):
    """Of one call of a block. Packed tokens are [1, tokens, features], or [tokens, features] if they came flat."""

    tokens: Tensor  # the block's input
    mask: Tensor | None  # as the block got it
    live: Tensor  # the numbers of the rows to compute
    places: Tensor  # of each row among those or -1, in the shape of the input's leading axes

    @classmethod
    def of(cls, tokens: Tensor, mask: Tensor, is_live: Tensor) -> "Padding":
        flat = is_live.flatten()
        return cls(tokens, mask, flat.nonzero().view(-1), flat.cumsum(0).mul(flat).sub(1).view(is_live.shape))

    def _indices(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return (self.live, self.places.view(-1)) if like.dim() == 2 else (self.live.unsqueeze(0), self.places)

    def pack(self, x: Tensor) -> Tensor:
        return gather_rows(x, *self._indices(x))  # type: ignore[no-any-return]

    def unpack(self, x: Tensor) -> Tensor:
        return gather_rows(x, *reversed(self._indices(x)))  # type: ignore[no-any-return]

    def attend(self, attention: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Under the block's own boolean mask, a padded query is made to see no key, and so costs nothing."""
        with compat.without_overrides():
            mask: Any = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            is_own = isinstance(mask, Tensor) and mask is self.mask and mask.dtype == torch.bool and mask.dim() == 4
            if is_own := is_own and bool(args) and args[0].dim() == 4 and args[0].shape[::2] == self.places.shape:
                is_skipped = (self.places < 0).unsqueeze(1)
                mask = mask & ~is_skipped.unsqueeze(-1)
        if not is_own:
            return attention(*args, **kwargs)
        if len(args) > 3:
            out = attention(*args[:3], mask, *args[4:], **kwargs)
        else:
            out = attention(*args, **kwargs | {"attn_mask": mask})
        if out.requires_grad:
            out.register_hook(lambda dout: None if dout is None else check_gradient(dout, is_skipped))
        return out


class _OfBlock(threading.local):
    padding: Padding | None = None  # while this thread runs a compiled block


of_block = _OfBlock()


def with_rank(packed: Tensor, rank: int) -> Tensor:
    return packed if packed.dim() == rank else packed.squeeze(0) if rank == 2 else packed.unsqueeze(0)
