"""Layer norm and RMS norm, which is not `centred`, alone or after dropout and a residual sum."""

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
from imbrex._dispatch.operator import operator
from imbrex._dispatch.routes import Result, route
from imbrex._dispatch.run import Run
from imbrex._dispatch.strides import is_channels_last
from imbrex._ops.dropout import dropout
from imbrex._runtime.native import native

_NORM = "Tensor input, SymInt[] shape, Tensor? weight, Tensor? bias, float eps, bool centred"
_DROPOUT = "float p, Tensor? seed, Tensor? skipped_rows"


def _names(*args: Any) -> list[str]:
    return ["layer_norm" if args[5] else "rms_norm"]


def _statistics(run: Run, input: Tensor, shape: list[int]) -> tuple[Tensor, Tensor]:
    rows = input.shape[: -len(shape)]
    return run.empty(rows, dtype=torch.float32), run.empty(rows, dtype=torch.float32)


@operator(f"norm({_NORM}) -> (Tensor, Tensor, Tensor)", _names)
def norm(run: Run, *problem: Any) -> tuple[Tensor, ...]:
    """Also returns each row's mean and reciprocal standard deviation."""
    input, centred = problem[0], problem[5]
    out = run.empty_like(input) if not centred and is_channels_last(input) else run.empty(input.shape)  # as stock's lie
    statistics = _statistics(run, *problem[:2])
    run(lambda: native.norm(native.Norm(*problem, *statistics), out))
    return out, *statistics


@operator(
    f"add_norm({_NORM}, Tensor residual, {_DROPOUT}) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda *args: [*["dropout"] * (args[7] > 0), "add", *_names(*args)],
)
def add_norm(run: Run, *args: Any) -> tuple[Tensor, ...]:
    """The norm of `total = dropout(input) + residual`, then `total`, then the statistics."""
    problem, residual, dropping = args[:6], args[6], args[7:]
    out, total, statistics = run.empty(args[0].shape), run.empty(args[0].shape), _statistics(run, *args[:2])
    run(lambda: native.add_norm(native.Norm(*problem, *statistics), native.Dropout(*dropping), residual, total, out))
    return out, total, *statistics


def _stock_backward(*args: Any) -> tuple[Tensor | None, ...]:
    dout, dskip, input, weight, eps, centred, mean, _, *dropping, wanted = args
    axes, shape = list(range(mean.dim(), input.dim())), input.shape[mean.dim() :]

    def centre(tensor: Tensor) -> Tensor:
        return tensor - tensor.mean(axes, keepdim=True) if centred else tensor

    scale = torch.rsqrt(centre(input).square().mean(axes, keepdim=True) + eps)
    unit, dunit = centre(input) * scale, dout if weight is None else dout * weight
    dinput = (centre(dunit) - unit * (dunit * unit).mean(axes, keepdim=True)) * scale
    dinput = dinput if dskip is None else dinput + dskip
    dropped = dropout(dinput, *dropping) if wanted[1] else None
    gradients = dinput, dropped, (dout * unit).sum_to_size(shape), dout.sum_to_size(shape)
    return tuple(gradient if want else None for gradient, want in zip(gradients, wanted, strict=True))


@operator(
    "norm_backward(Tensor dout, Tensor? dskip, Tensor input, Tensor? weight, float eps, bool centred, Tensor mean,"
    f" Tensor rstd, {_DROPOUT}, bool[4] wanted) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    _names,
    stock=_stock_backward,
)
def norm_backward(run: Run, *args: Any) -> tuple[Tensor | None, ...]:
    """The gradients of the input, of the input before dropout, of the weight and of the bias."""
    dout, dskip, input, weight, eps, centred, mean, rstd, *dropping, wanted = args
    shape = input.shape[mean.dim() :]
    parameter_type = torch.float32 if weight is None else weight.dtype
    gradients = (
        run.empty(input.shape, dtype=input.dtype) if wanted[0] else None,
        run.empty(input.shape, dtype=input.dtype) if wanted[1] else None,
        run.empty(shape, dtype=parameter_type) if wanted[2] else None,
        run.empty(shape, dtype=parameter_type) if wanted[3] else None,
    )

    def launch() -> None:
        problem = native.Norm(input, shape, weight, None, eps, centred, mean, rstd)
        native.norm_backward(problem, native.Dropout(*dropping), dout, dskip, native.NormGradients(*gradients))

    run(launch)
    return gradients


def _save_norm(ctx: Any, outputs: tuple[Tensor, ...], *args: Any) -> None:
    ctx.options = args[4:6]
    ctx.save_for_backward(args[0], args[2], *outputs[1:])


@norm.gradient(_save_norm)
def _(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    (input, weight, *statistics), needs = ctx.saved_tensors, ctx.needs_input_grad
    wanted, dropping = [needs[0], False, needs[2], needs[3]], (0.0, None, None)
    dinput, _, dweight, dbias = norm_backward(dout, None, input, weight, *ctx.options, *statistics, *dropping, wanted)
    return dinput, None, dweight, dbias, None, None


def _save_add_norm(ctx: Any, outputs: tuple[Tensor, ...], *args: Any) -> None:
    ctx.options, ctx.p = args[4:6], args[7]
    ctx.save_for_backward(*args[8:], args[2], *outputs[1:])


@add_norm.gradient(_save_add_norm, outputs=2)
def _(ctx: Any, dout: Tensor | None, dskip: Tensor | None) -> tuple[Tensor | None, ...]:
    seed, skipped_rows, weight, total, *statistics = ctx.saved_tensors
    needs, drops, dropping = ctx.needs_input_grad, ctx.p > 0, (ctx.p, seed, skipped_rows)
    if dout is None:  # only the sum was used, so the parameters get no gradient
        return dropout(dskip, *dropping) if drops else dskip, None, None, None, None, None, dskip
    wanted = [True, drops and needs[0], needs[2], needs[3]]
    gradients = norm_backward(dout, dskip, total, weight, *ctx.options, *statistics, *dropping, wanted)
    dtotal, ddropped, dweight, dbias = gradients
    return ddropped if drops else dtotal, None, dweight, dbias, None, None, dtotal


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
    return reason or norm(input, as_tuple(normalized_shape), weight, bias, eps, True)[0]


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
    return norm(input, as_tuple(normalized_shape), weight, None, eps, False)[0]
