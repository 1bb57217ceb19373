"""Takes over dropout, and stores no mask: the backward pass draws it again from the seed.

An element's fate depends only on the seed and on its place in the tensor. Rows that were packed together keep their
places if `skipped_rows` says, for each, how many rows before it were left out.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.eligibility import unsupported_reason
from imbrex._dispatch.operator import Gradients, operator
from imbrex._dispatch.routes import Result, route
from imbrex._dispatch.run import Run

SEED_LIMIT = 2**63 - 1


def draw_seed(device: torch.device) -> Tensor:
    """Draws from the device's generator, so that `manual_seed`, checkpointing and CUDA graphs govern it."""
    return torch.randint(SEED_LIMIT, (), dtype=torch.int64, device=device)


def _stock(input: Tensor, p: float, seed: Tensor, skipped_rows: Tensor | None) -> Tensor:
    ones = torch.ones(input.shape, dtype=torch.float32, device=input.device)
    factors: Tensor = dropout.constant(ones, p, seed, skipped_rows)
    return (input * factors).to(input.dtype)


@operator("dropout(Tensor input, float p, Tensor seed, Tensor? skipped_rows) -> Tensor", "dropout", stock=_stock)
def dropout(run: Run, input: Tensor, p: float, seed: Tensor, skipped_rows: Tensor | None) -> Tensor:
    out = run.empty_like(input)
    run("dropout", input=input, p=p, seed=seed, skipped_rows=skipped_rows, out=out)
    return out


def _save(ctx: Any, p: float, seed: Tensor, skipped_rows: Tensor | None) -> None:
    ctx.p = p
    ctx.save_for_backward(seed, skipped_rows)


@dropout.gradient(_save)
def _(ctx: Any, dout: Tensor) -> Gradients:
    seed, skipped_rows = ctx.saved_tensors
    return {"input": dropout(dout, ctx.p, seed, skipped_rows)}


def _is_dropping(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> bool:
    return training and p != 0


@route("dropout", [F.dropout], 1 << 13, applies=_is_dropping, draws=_is_dropping)
def try_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Result:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p must be between 0 and 1, but is {p}")
    if p == 0 or not training:
        return input
    if reason := unsupported_reason(input):
        return reason
    out = dropout(input, float(p), draw_seed(input.device), None)
    return input.copy_(out) if inplace else out
