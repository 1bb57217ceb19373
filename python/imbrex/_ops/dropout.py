"""Dropout that stores no mask: the backward pass draws it again from the seed."""

from typing import Any

import torch
from torch import Tensor

from imbrex._ops.operator import operator
from imbrex._ops.run import Run
from imbrex._runtime.native import native


def draw_seed(device: torch.device) -> Tensor:
    """From the device's generator, so that `manual_seed`, checkpointing and CUDA graphs govern it."""
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device=device)


def _stock(input: Tensor, p: float, seed: Tensor) -> Tensor:
    factors: Tensor = dropout.constant(torch.ones(input.shape, dtype=torch.float32, device=input.device), p, seed)
    return (input * factors).to(input.dtype)


@operator("dropout(Tensor input, float p, Tensor seed) -> Tensor", "dropout", stock=_stock)
def dropout(run: Run, input: Tensor, p: float, seed: Tensor) -> Tensor:
    out = run.empty_like(input)
    run(lambda: native.dropout(input, native.Dropout(p, seed), out))
    return out


def _save(ctx: Any, out: Tensor, input: Tensor, p: float, seed: Tensor) -> None:
    ctx.p = p
    ctx.save_for_backward(seed)


@dropout.gradient(_save)
def _(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None]:
    return dropout(dout, ctx.p, *ctx.saved_tensors), None, None
