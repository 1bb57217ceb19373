"""Takes over layer norm and RMS norm, which is not `centred`, alone or after dropout and a residual sum."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.eligibility import (
    as_tuple,
    is_autocast_to_float,
    mismatch,
    unsupported_reason,
    widened,
)
from imbrex._dispatch.operator import Gradients, operator
from imbrex._dispatch.routes import Result, route
from imbrex._dispatch.run import Run
from imbrex._dispatch.strides import is_channels_last
from imbrex._ops.dropout import dropout

_NORM = "Tensor input, SymInt[] shape, Tensor? weight, Tensor? bias, float eps, bool centred"
_DROPOUT = "float p, Tensor? seed, Tensor? skipped_rows"


def _names(centred: bool) -> list[str]:
    return ["layer_norm" if centred else "rms_norm"]


def _empty_statistics(run: Run, input: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    rows = input.shape[: -len(shape)]
    return run.empty(rows, dtype=torch.float32), run.empty(rows, dtype=torch.float32)


@operator(f"norm({_NORM}) -> (Tensor, Tensor, Tensor)", _names)
def norm(
    run: Run, input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the result, in stock's layout, and each row's mean and reciprocal standard deviation."""
    out = run.empty_like(input) if not centred and is_channels_last(input) else run.empty(input.shape)
    mean, rstd = _empty_statistics(run, input, shape)
    run(
        "norm",
        input=input,
        shape=shape,
        weight=weight,
        bias=bias,
        epsilon=eps,
        centred=centred,
        mean=mean,
        rstd=rstd,
        out=out,
    )
    return out, mean, rstd


@operator(
    f"add_norm({_NORM}, Tensor residual, {_DROPOUT}) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda p, centred: [*["dropout"] * (p > 0), "add", *_names(centred)],
    skippable=("total",),
)
def add_norm(
    run: Run,
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    residual: Tensor,
    p: float,
    seed: Tensor | None,
    skipped_rows: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the norm of `total = dropout(input) + residual`, then `total`, then the statistics."""
    dtype = torch.promote_types(input.dtype, residual.dtype)
    out, total = run.empty(input.shape, dtype=dtype), run.empty(input.shape, dtype=dtype)
    mean, rstd = _empty_statistics(run, input, shape)
    run(
        "add_norm",
        input=input,
        shape=shape,
        weight=weight,
        bias=bias,
        epsilon=eps,
        centred=centred,
        p=p,
        seed=seed,
        skipped_rows=skipped_rows,
        residual=residual,
        mean=mean,
        rstd=rstd,
        total=total,
        out=out,
    )
    return out, total, mean, rstd


def _stock_backward(
    dout: Tensor,
    dskip: Tensor | None,
    input: Tensor,
    weight: Tensor | None,
    eps: float,
    centred: bool,
    mean: Tensor,
    rstd: Tensor,
    p: float,
    seed: Tensor | None,
    skipped_rows: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    _, wants_dropped, _, _ = wanted
    axes, shape = list(range(mean.dim(), input.dim())), input.shape[mean.dim() :]

    def centre(tensor: Tensor) -> Tensor:
        return tensor - tensor.mean(axes, keepdim=True) if centred else tensor

    scale = torch.rsqrt(centre(input).square().mean(axes, keepdim=True) + eps)
    unit, dunit = centre(input) * scale, dout if weight is None else dout * weight
    dinput = (centre(dunit) - unit * (dunit * unit).mean(axes, keepdim=True)) * scale
    dinput = dinput if dskip is None else dinput + dskip
    dropped = dropout(dinput, p, seed, skipped_rows) if wants_dropped else None
    gradients = dinput, dropped, (dout * unit).sum_to_size(shape), dout.sum_to_size(shape)
    return tuple(gradient if want else None for gradient, want in zip(gradients, wanted, strict=True))


@operator(
    "norm_backward(Tensor dout, Tensor? dskip, Tensor input, Tensor? weight, float eps, bool centred, Tensor mean,"
    f" Tensor rstd, {_DROPOUT}, bool[4] wanted) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    _names,
    stock=_stock_backward,
)
def norm_backward(
    run: Run,
    dout: Tensor,
    dskip: Tensor | None,
    input: Tensor,
    weight: Tensor | None,
    eps: float,
    centred: bool,
    mean: Tensor,
    rstd: Tensor,
    p: float,
    seed: Tensor | None,
    skipped_rows: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    """Returns the `wanted` gradients: of the input, of the input before dropout, of the weight and of the bias."""
    wants_input, wants_dropped, wants_weight, wants_bias = wanted
    shape, parameter_type = input.shape[mean.dim() :], torch.float32 if weight is None else weight.dtype
    dinput = run.empty(input.shape, dtype=input.dtype) if wants_input else None
    ddropped = run.empty(input.shape, dtype=input.dtype) if wants_dropped else None
    dweight = run.empty(shape, dtype=parameter_type) if wants_weight else None
    dbias = run.empty(shape, dtype=parameter_type) if wants_bias else None
    run(
        "norm_backward",
        input=input,
        shape=shape,
        weight=weight,
        epsilon=eps,
        centred=centred,
        mean=mean,
        rstd=rstd,
        p=p,
        seed=seed,
        skipped_rows=skipped_rows,
        dout=dout,
        dskip=dskip,
        dinput=dinput,
        ddropped=ddropped,
        dweight=dweight,
        dbias=dbias,
    )
    return dinput, ddropped, dweight, dbias


def _save_norm(
    ctx: Any, outputs: tuple[Tensor, ...], input: Tensor, weight: Tensor | None, eps: float, centred: bool
) -> None:
    (_, mean, rstd), ctx.eps, ctx.centred = outputs, eps, centred
    ctx.save_for_backward(input, weight, mean, rstd)


@norm.gradient(_save_norm)
def _(ctx: Any, dout: Tensor) -> Gradients:
    (input, weight, mean, rstd), needs = ctx.saved_tensors, ctx.needs
    dskip, no_dropout, wanted = None, (0.0, None, None), [needs.input, False, needs.weight, needs.bias]
    dinput, _, dweight, dbias = norm_backward(
        dout, dskip, input, weight, ctx.eps, ctx.centred, mean, rstd, *no_dropout, wanted
    )
    return {"input": dinput, "weight": dweight, "bias": dbias}


def _save_add_norm(
    ctx: Any,
    outputs: tuple[Tensor, ...],
    weight: Tensor | None,
    eps: float,
    centred: bool,
    p: float,
    seed: Tensor | None,
    skipped_rows: Tensor | None,
) -> None:
    (_, total, mean, rstd), ctx.eps, ctx.centred, ctx.p = outputs, eps, centred, p
    ctx.save_for_backward(seed, skipped_rows, weight, total, mean, rstd)


@add_norm.gradient(_save_add_norm, outputs=2)
def _(ctx: Any, dout: Tensor | None, dskip: Tensor | None) -> Gradients:
    (seed, skipped_rows, weight, total, mean, rstd), needs, drops = ctx.saved_tensors, ctx.needs, ctx.p > 0
    if dout is None:  # Only the sum was used, so the parameters get no gradient.
        return {"input": dropout(dskip, ctx.p, seed, skipped_rows) if drops else dskip, "residual": dskip}
    wanted = [True, drops and needs.input, needs.weight, needs.bias]
    dtotal, ddropped, dweight, dbias = norm_backward(
        dout, dskip, total, weight, ctx.eps, ctx.centred, mean, rstd, ctx.p, seed, skipped_rows, wanted
    )
    return {"input": ddropped if drops else dtotal, "weight": dweight, "bias": dbias, "residual": dtotal}


@route("layer_norm", [F.layer_norm, torch.layer_norm], 1 << 16)
def try_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Result:
    input, weight, bias = widened(input, weight, bias)
    if reason := unsupported_reason(input, weight, bias):
        return reason
    in_float32 = all(parameter is None or parameter.dtype == torch.float32 for parameter in (weight, bias))
    reason = "" if in_float32 else mismatch(input, weight, bias)
    return reason or norm(input, as_tuple(normalized_shape), weight, bias, float(eps), True)[0]


@route("rms_norm", [F.rms_norm, torch.rms_norm], 1 << 14)
def try_rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Result:
    if reason := unsupported_reason(input, weight):
        return reason
    if is_autocast_to_float(input):
        return "autocast's rule for it depends on the release of PyTorch"
    if weight is not None and weight.is_floating_point() and weight.dtype != input.dtype:
        return "no kernel for operands of different types"
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return norm(input, as_tuple(normalized_shape), weight, None, float(eps), False)[0]
