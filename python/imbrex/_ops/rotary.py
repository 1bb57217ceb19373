"""Applies the rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from imbrex._dispatch.operator import Gradients, operator
from imbrex._dispatch.run import Run
from imbrex._dispatch.strides import strides_like


def _stock(input: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    first, second = (input * sin if transposed else input).chunk(2, -1)
    return input * cos + (torch.cat([second, -first], -1) if transposed else torch.cat([-second, first], -1) * sin)


@operator("rotary(Tensor input, Tensor cos, Tensor sin, bool transposed) -> Tensor", "rotary", stock=_stock)
def rotary(run: Run, input: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    """Computes `input * cos + rotate_half(input) * sin`, or the transpose of that map. The tables are constants."""
    out = run.empty(input.shape, strides_like(input.shape, input), torch.promote_types(input.dtype, cos.dtype))
    run("rotary", input=input, cos=cos, sin=sin, transposed=transposed, out=out)
    return out


def _save(ctx: Any, cos: Tensor, sin: Tensor, transposed: bool) -> None:
    if cos.requires_grad or sin.requires_grad:
        raise RuntimeError("rotary: cos and sin must not require a gradient")
    ctx.transposed = transposed
    ctx.save_for_backward(cos, sin)


@rotary.gradient(_save)
def _(ctx: Any, dout: Tensor) -> Gradients:
    cos, sin = ctx.saved_tensors
    return {"input": rotary(dout, cos, sin, not ctx.transposed)}
