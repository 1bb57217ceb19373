"""Takes over a short convolution of each channel along a sequence, as linear attention and state-space models have."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.eligibility import as_tuple, autocast, mismatch, unsupported_reason
from imbrex._dispatch.operator import Gradients, operator, stock_gradients
from imbrex._dispatch.routes import Result, route
from imbrex._dispatch.run import Run
from imbrex._ops.arithmetic import contiguous, sum_to

NAME = "depthwise_conv1d"
_MOST_TAPS = 8


def _stock(input: Tensor, weight: Tensor, bias: Tensor | None, padding: int, length: int) -> Tensor:
    padded = F.pad(input.mT, (padding, length + len(weight) - 1 - padding - input.shape[1]))
    return F.conv1d(padded, weight.T.unsqueeze(1), bias, groups=input.shape[2]).mT


@operator(
    "depthwise_conv(Tensor input, Tensor weight, Tensor? bias, int padding, SymInt length) -> Tensor",
    NAME,
    stock=_stock,
)
def depthwise_conv(run: Run, input: Tensor, weight: Tensor, bias: Tensor | None, padding: int, length: int) -> Tensor:
    """`input` is [batch, length, channels], and `weight` is [taps, channels]. `padding` is at the front."""
    out = run.empty((input.shape[0], length, input.shape[2]))
    run("depthwise_conv", input=input, weight=weight, bias=bias, padding=padding, out=out)
    return out


def _stock_backward(dout: Tensor, input: Tensor, taps: int, padding: int) -> Tensor | None:
    weight = input.new_zeros(taps, input.shape[2])
    return stock_gradients(lambda weight: _stock(input, weight, None, padding, dout.shape[1]), [weight], dout)[0]


@operator(
    "depthwise_conv_backward(Tensor dout, Tensor input, int taps, int padding) -> Tensor", NAME, stock=_stock_backward
)
def depthwise_conv_backward(run: Run, dout: Tensor, input: Tensor, taps: int, padding: int) -> Tensor:
    dweight = run.empty((taps, input.shape[2]))
    run("depthwise_conv_backward", dout=dout, input=input, padding=padding, dweight=dweight)
    return dweight


def _save(ctx: Any, input: Tensor, weight: Tensor, padding: int) -> None:
    ctx.padding, ctx.length = padding, input.shape[1]
    ctx.save_for_backward(input if ctx.needs.weight else None, weight)


@depthwise_conv.gradient(_save)
def _(ctx: Any, dout: Tensor) -> Gradients:
    (input, weight), needs = ctx.saved_tensors, ctx.needs
    taps = weight.shape[0]
    return {
        "input": depthwise_conv(dout, weight.flip(0), None, taps - 1 - ctx.padding, ctx.length)
        if needs.input
        else None,
        "weight": depthwise_conv_backward(dout, input, taps, ctx.padding) if needs.weight else None,
        "bias": sum_to(dout, dout.shape[-1:]) if needs.bias else None,
    }


def try_short_conv(input: Tensor, weight: Tensor, bias: Tensor | None, padding: int, length: int) -> Result:
    """Takes the channels second, as stock does, though they are innermost in memory. `weight` is [channels, taps]."""
    input, weight, bias = autocast(input, weight, bias)
    reason = unsupported_reason(input, weight, bias) or mismatch(input, weight, bias)
    return reason or depthwise_conv(input.mT, weight.T, bias, padding, length).mT


def _is_short(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> bool:
    if input.dim() != 3 or weight.dim() != 3 or weight.shape[:2] != (groups, 1) or input.shape[1] != groups:
        return False
    (front, *more), taps = as_tuple(padding), weight.shape[2]
    is_plain = as_tuple(stride) == as_tuple(dilation) == (1,) and type(front) is int and not more
    return is_plain and 0 <= front < taps <= min(_MOST_TAPS, input.shape[2])


@route(NAME, [F.conv1d], 1 << 16, applies=_is_short)
def try_conv1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Any = 1, padding: Any = 0, *_: Any, **__: Any
) -> Result:
    (front,) = as_tuple(padding)
    out = try_short_conv(input, weight[:, 0], bias, front, input.shape[2] + 2 * front - weight.shape[2] + 1)
    return out if isinstance(out, str) else contiguous(out)
