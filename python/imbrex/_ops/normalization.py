"""Layer norm and softmax."""

from typing import Any

import torch
from torch import Tensor

from imbrex._operator import Run, operator
from imbrex._runtime import native


@operator(
    "layer_norm(Tensor input, SymInt[] shape, Tensor? weight, Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)",
    "layer_norm",
)
def layer_norm(
    run: Run, input: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns each row's mean and reciprocal standard deviation."""
    rows = input.shape[: -len(shape)]
    outputs = run.empty(input.shape), run.empty(rows), run.empty(rows)
    run(native.layer_norm, input, shape, weight, bias, eps, *outputs)
    return outputs


def _stock_layer_norm_backward(
    dout: Tensor, input: Tensor, weight: Tensor | None, mean: Tensor, rstd: Tensor, eps: float, wanted: list[bool]
) -> tuple[Tensor | None, ...]:
    axes, shape = list(range(mean.dim(), input.dim())), input.shape[mean.dim() :]
    centred = input - input.mean(axes, keepdim=True)
    scale = torch.rsqrt(centred.square().mean(axes, keepdim=True) + eps)
    unit, dunit = centred * scale, dout if weight is None else dout * weight
    dinput = (dunit - dunit.mean(axes, keepdim=True) - unit * (dunit * unit).mean(axes, keepdim=True)) * scale
    gradients = dinput, (dout * unit).sum_to_size(shape), dout.sum_to_size(shape)
    return tuple(gradient if want else None for gradient, want in zip(gradients, wanted, strict=True))


@operator(
    "layer_norm_backward(Tensor dout, Tensor input, Tensor? weight, Tensor mean, Tensor rstd, float eps,"
    " bool[3] wanted) -> (Tensor?, Tensor?, Tensor?)",
    "layer_norm",
    stock=_stock_layer_norm_backward,
)
def layer_norm_backward(
    run: Run,
    dout: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    eps: float,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    shapes = input.shape, input.shape[mean.dim() :], input.shape[mean.dim() :]
    gradients = tuple(run.empty(shape) if want else None for shape, want in zip(shapes, wanted, strict=True))
    run(native.layer_norm_backward, dout, input, weight, mean, rstd, *gradients)
    return gradients


def _save_layer_norm(
    ctx: Any, outputs: tuple[Tensor, ...], input: Tensor, _: Any, weight: Tensor | None, bias: Any, eps: float
) -> None:
    ctx.eps = eps
    ctx.save_for_backward(input, weight, *outputs[1:])


@layer_norm.gradient(_save_layer_norm)
def _(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    dinput, dweight, dbias = layer_norm_backward(dout, *ctx.saved_tensors, ctx.eps, [needs[0], needs[2], needs[3]])
    return dinput, None, dweight, dbias, None


@operator("softmax(Tensor input, int dim) -> Tensor", "softmax")
def softmax(run: Run, input: Tensor, dim: int) -> Tensor:
    out = run.empty(input.shape)
    run(native.softmax, input, dim, out)
    return out


def _stock_softmax_backward(dout: Tensor, out: Tensor, dim: int) -> Tensor:
    return out * (dout - (dout * out).sum(dim, keepdim=True))


@operator("softmax_backward(Tensor dout, Tensor out, int dim) -> Tensor", "softmax", stock=_stock_softmax_backward)
def softmax_backward(run: Run, dout: Tensor, out: Tensor, dim: int) -> Tensor:
    dinput = run.empty(out.shape)
    run(native.softmax_backward, dout, out, dim, dinput)
    return dinput


def _save_softmax(ctx: Any, out: Tensor, input: Tensor, dim: int) -> None:
    ctx.dim = dim
    ctx.save_for_backward(out)


@softmax.gradient(_save_softmax)
def _(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
    return softmax_backward(dout, *ctx.saved_tensors, ctx.dim), None
