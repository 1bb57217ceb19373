"""Takes over softmax."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.eligibility import (
    is_autocast_to_float,
    unsupported_option,
    unsupported_reason,
)
from imbrex._dispatch.operator import Gradients, operator
from imbrex._dispatch.routes import Result, route
from imbrex._dispatch.run import Run


@operator("softmax(Tensor input, int dim, ScalarType dtype) -> Tensor", "softmax")
def softmax(run: Run, input: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    out = run.empty(input.shape, dtype=dtype)
    run("softmax", input=input, axis=dim, out=out)
    return out


def _stock_softmax_backward(dout: Tensor, out: Tensor, dim: int) -> Tensor:
    return out * (dout - (dout * out).sum(dim, keepdim=True))


@operator("softmax_backward(Tensor dout, Tensor out, int dim) -> Tensor", "softmax", stock=_stock_softmax_backward)
def softmax_backward(run: Run, dout: Tensor, out: Tensor, dim: int) -> Tensor:
    dinput = run.empty(out.shape)
    run("softmax_backward", dout=dout, out=out, axis=dim, dinput=dinput)
    return dinput


def _save_softmax(ctx: Any, outputs: Tensor, dim: int) -> None:
    ctx.dim = dim
    ctx.save_for_backward(outputs)


@softmax.gradient(_save_softmax)
def _(ctx: Any, dout: Tensor) -> Gradients:
    (out,) = ctx.saved_tensors
    return {"input": softmax_backward(dout, out, ctx.dim)}


@route("softmax", [F.softmax, torch.softmax, Tensor.softmax], 1 << 17)
def try_softmax(input: Tensor, dim: Any = None, dtype: Any = None, *, _stacklevel: int = 3, **options: Any) -> Result:
    if type(dim) is not int:
        return "no kernel for an implicit dim"
    reason = unsupported_reason(input) or unsupported_option(
        {"dtype": None if dtype in (input.dtype, torch.float32) else dtype, **options}
    )
    return reason or softmax(input, dim, dtype or (torch.float32 if is_autocast_to_float(input) else input.dtype))
