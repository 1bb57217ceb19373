"""Fuses a frozen linear layer with its low-rank adapter, for traced graphs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.operator import PRECISION, Gradients, operator, stock_gradients
from imbrex._dispatch.run import Run
from imbrex._ops.linear import empty_result
from imbrex._ops.linear_gradients import input_gradient, save_layers, saved_layers
from imbrex._ops.quantized_format import stock_dequantize

# `dropped` is the adapter's input, if that is not the layer's. `weight` may be quantised.
_LAYER = "Tensor input, Tensor? dropped, Tensor down, Tensor up, Tensor weight"
_NAMES = "linear", "lora"


def _flops(input: Tensor, down: Tensor, up: Tensor, weight: Tensor) -> int:
    features = input.shape[-1]
    rows = input.numel() // max(1, features)
    return 2 * rows * (down.numel() + up.numel() + weight.shape[0] * features)


@operator(
    f"lora_linear({_LAYER}, Tensor? bias, ScalarType dtype, {PRECISION}) -> (Tensor, Tensor)",
    lambda: _NAMES,
    flops=_flops,
)
def lora_linear(
    run: Run,
    input: Tensor,
    dropped: Tensor | None,
    down: Tensor,
    up: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Returns `linear(input, weight, bias) + linear(hidden, up)`, and `hidden = linear(dropped or input, down)`."""
    out, hidden = empty_result(run, input, weight, dtype), empty_result(run, input, down, torch.float32)
    run("lora_linear", input=input, weight=weight, bias=bias, dropped=dropped, down=down, up=up, hidden=hidden, out=out)
    return out, hidden


def _stock_backward(
    dout: Tensor,
    hidden: Tensor,
    dtype: torch.dtype | None,
    input: Tensor,
    dropped: Tensor | None,
    down: Tensor,
    up: Tensor,
    weight: Tensor,
) -> tuple[Tensor | None, ...]:
    widened = stock_dequantize(weight, input.shape[-1]) if weight.dtype == torch.uint8 else weight.float()

    def forward(input: Tensor, dropped: Tensor | None, down: Tensor, up: Tensor) -> Tensor:
        hidden = F.linear((input if dropped is None else dropped).float(), down.float())
        return (F.linear(input.float(), widened) + F.linear(hidden, up.float())).to(dout.dtype)

    dinput, ddropped, ddown, dup = stock_gradients(forward, [input, dropped, down, up], dout)
    return (None, None, ddown, dup) if dtype is None else (dinput, ddropped, ddown, dup)


def _backward_flops(dtype: torch.dtype | None, input: Tensor, down: Tensor, up: Tensor, weight: Tensor) -> int:
    """Counts the gradients of `hidden`, `up` and `down`, and then the input's through `down` and the weight."""
    features = input.shape[-1]
    for_input = 0 if dtype is None else down.numel() + weight.shape[0] * features
    return 2 * (input.numel() // max(1, features)) * (2 * up.numel() + down.numel() + for_input)


@operator(
    f"lora_linear_backward(Tensor dout, Tensor hidden, ScalarType? dtype, {_LAYER}, {PRECISION})"
    " -> (Tensor?, Tensor?, Tensor, Tensor)",
    lambda: _NAMES,
    flops=_backward_flops,
    stock=_stock_backward,
)
def lora_linear_backward(
    run: Run,
    dout: Tensor,
    hidden: Tensor,
    dtype: torch.dtype | None,
    input: Tensor,
    dropped: Tensor | None,
    down: Tensor,
    up: Tensor,
    weight: Tensor,
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of `input`, `dropped`, `down` and `up`. `dtype` is the input's, if it wants a gradient."""
    dinput = None if dtype is None else run.empty(input.shape, dtype=dtype)
    ddropped = None if dtype is None or dropped is None else run.empty(input.shape, dtype=dropped.dtype)
    ddown = run.empty(down.shape, dtype=down.dtype)
    dup = run.empty(up.shape, (1, up.shape[0]), up.dtype)  # Column-major, its matmul reads `dout` in place.
    run(
        "lora_linear_backward",
        dout=dout,
        input=input,
        weight=weight,
        dropped=dropped,
        down=down,
        up=up,
        hidden=hidden,
        dinput=dinput,
        ddropped=ddropped,
        ddown=ddown,
        dup=dup,
    )
    return dinput, ddropped, ddown, dup


def _save(
    ctx: Any,
    outputs: tuple[Tensor, Tensor],
    input: Tensor,
    dropped: Tensor | None,
    down: Tensor,
    up: Tensor,
    weight: Tensor,
) -> None:
    if ctx.needs.weight or ctx.needs.bias:
        raise RuntimeError("lora_linear: weight and bias must not require a gradient")
    _, hidden = outputs
    # The layer is linear in its input, so only the adapter's is needed, and gives the other its shape.
    adapter_input = input if dropped is None else dropped
    save_layers(ctx, input, [weight], reads_weights=True, others=[hidden, adapter_input, dropped, down, up])


@lora_linear.gradient(_save)
def _(ctx: Any, dout: Tensor) -> Gradients:
    _, (weight,), (hidden, input, dropped, down, up) = saved_layers(ctx)
    dtype = ctx.input_type if ctx.needs.input or ctx.needs.dropped else None
    dinput, ddropped, ddown, dup = lora_linear_backward(
        dout, hidden, dtype, input, dropped, down, up, weight, ctx.precision
    )
    return {"input": input_gradient(ctx, dinput), "dropped": ddropped, "down": ddown, "up": dup}
