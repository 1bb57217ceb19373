"""Softmax."""

from typing import Any

import torch
from torch import Tensor

from imbrex._ops.operator import operator
from imbrex._ops.run import Run
from imbrex._runtime.native import native


@operator("softmax(Tensor input, int dim, ScalarType dtype) -> Tensor", "softmax")
def softmax(run: Run, input: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    out = run.empty(input.shape, dtype=dtype)
    run(native.softmax, input, dim, out)
    return out


def _stock_softmax_backward(dout: Tensor, out: Tensor, dim: int) -> Tensor:
    return out * (dout - (dout * out).sum(dim, keepdim=True))


@operator("softmax_backward(Tensor dout, Tensor out, int dim) -> Tensor", "softmax", stock=_stock_softmax_backward)
def softmax_backward(run: Run, dout: Tensor, out: Tensor, dim: int) -> Tensor:
    dinput = run.empty(out.shape)
    run(native.softmax_backward, dout, out, dim, dinput)
    return dinput


def _save_softmax(ctx: Any, out: Tensor, input: Tensor, dim: int, dtype: torch.dtype) -> None:
    ctx.dim = dim
    ctx.save_for_backward(out)


@softmax.gradient(_save_softmax)
def _(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None]:
    return softmax_backward(dout, *ctx.saved_tensors, ctx.dim), None, None
