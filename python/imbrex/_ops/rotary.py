"""The rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from imbrex._dispatch.operator import operator
from imbrex._dispatch.run import Run
from imbrex._runtime.native import native


def _stock(input: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    first, second = (input * sin if transposed else input).chunk(2, -1)
    return input * cos + (torch.cat([second, -first], -1) if transposed else torch.cat([-second, first], -1) * sin)


@operator("rotary(Tensor input, Tensor cos, Tensor sin, bool transposed) -> Tensor", "rotary", stock=_stock)
def rotary(run: Run, input: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    """`input * cos + rotate_half(input) * sin`, or the transpose of that map. The tables are constants."""
    out = run.empty_like(input)
    run(native.rotary, input, cos, sin, transposed, out)
    return out


def _save(ctx: Any, out: Tensor, input: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> None:
    if cos.requires_grad or sin.requires_grad:
        raise RuntimeError("rotary: cos and sin must not require a gradient")
    ctx.transposed = transposed
    ctx.save_for_backward(cos, sin)


@rotary.gradient(_save)
def _(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None, None]:
    return rotary(dout, *ctx.saved_tensors, not ctx.transposed), None, None, None
