"""A frozen linear layer with a low-rank adapter, for the torch.compile back end."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.operator import PRECISION, operator, stock_gradients
from imbrex._dispatch.run import Run
from imbrex._ops.linear import results, shared_gradient
from imbrex._ops.matmul import as_matrix
from imbrex._ops.quantized_format import stock_dequantize
from imbrex._runtime.native import native

# `dropped` is the adapter's input, if that is not the layer's. `weight` may be quantised.
_LAYER = "Tensor input, Tensor? dropped, Tensor down, Tensor up, Tensor weight"


def _flops(input: Tensor, *weights: Tensor) -> int:
    def elements(weight: Tensor) -> int:
        return weight.shape[0] * input.shape[-1] if weight.dtype == torch.uint8 else weight.numel()

    return 2 * input.numel() // max(1, input.shape[-1]) * sum(elements(weight) for weight in weights)


@operator(
    f"lora_linear({_LAYER}, Tensor? bias, ScalarType dtype, {PRECISION}) -> (Tensor, Tensor)",
    lambda *_: ["linear", "lora"],
    flops=lambda _, *args: _flops(args[0], *args[2 : 3 if results.are_unread else 5]),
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
    """`linear(input, weight, bias) + linear(hidden, up)`, and `hidden`, which is `linear(dropped or input, down)`."""
    out = run.empty((*input.shape[:-1], *weight.shape[:1]), dtype=dtype)
    hidden = run.empty((*input.shape[:-1], *down.shape[:1]), dtype=torch.float32)
    if results.are_unread:
        run(native.matmul, as_matrix(input if dropped is None else dropped), down.T, as_matrix(hidden))
    else:
        run(lambda: native.lora_linear(input, weight, bias, native.Lora(dropped, down, up, hidden), out))
    return out, hidden


def _stock_backward(dout: Tensor, hidden: Tensor, dtype: torch.dtype | None, *layer: Any) -> tuple[Tensor | None, ...]:
    weight = stock_dequantize(layer[4], layer[0].shape[-1]) if layer[4].dtype == torch.uint8 else layer[4].float()

    def forward(input: Tensor, dropped: Tensor | None, down: Tensor, up: Tensor) -> Tensor:
        hidden = F.linear((input if dropped is None else dropped).float(), down.float())
        return (F.linear(input.float(), weight) + F.linear(hidden, up.float())).to(dout.dtype)

    gradients = stock_gradients(forward, layer[:4], dout)
    return gradients if dtype is not None else (None, None, *gradients[2:])


@operator(
    f"lora_linear_backward(Tensor dout, Tensor hidden, ScalarType? dtype, {_LAYER}, {PRECISION})"
    " -> (Tensor?, Tensor?, Tensor, Tensor)",
    lambda *_: ["linear", "lora"],
    flops=lambda _, *args: _flops(args[3], *args[5:7], args[6], *(args[5], args[7]) * (args[2] is not None)),
    stock=_stock_backward,
)
def lora_linear_backward(
    run: Run, dout: Tensor, hidden: Tensor, dtype: torch.dtype | None, *layer: Any
) -> tuple[Any, ...]:
    """The gradients of the layer's first four tensors. `dtype` is the input's, if its gradient is wanted."""
    input, dropped, down, up, weight = layer
    gradients = (
        None if dtype is None else run.empty(input.shape, dtype=dtype),
        None if dtype is None or dropped is None else run.empty(input.shape, dtype=dropped.dtype),
        run.empty(down.shape, dtype=down.dtype),
        run.empty(up.shape, (1, len(up)), up.dtype),  # by columns: its product has few rows and reads `dout` in place
    )

    def launch() -> None:
        adapter = native.Lora(dropped, down, up, hidden)
        native.lora_linear_backward(dout, input, weight, adapter, native.LoraGradients(*gradients))

    run(launch)
    return gradients


def _save(ctx: Any, outputs: tuple[Tensor, Tensor], *args: Any) -> None:
    if any(ctx.needs_input_grad[4:]):
        raise RuntimeError("lora_linear: weight and bias must not require a gradient")
    input, dropped = args[:2]
    ctx.is_leaf, ctx.dtype = input.is_leaf, input.dtype if any(ctx.needs_input_grad[:2]) else None
    # The layer is linear in its input, so only the adapter's is needed, and gives the other its shape.
    ctx.save_for_backward(outputs[1], input if dropped is None else dropped, *args[1:5])


@lora_linear.gradient(_save)
def _(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    hidden, *layer = ctx.saved_tensors
    dinput, *others = lora_linear_backward(dout, hidden, ctx.dtype, *layer, ctx.precision)
    return shared_gradient(ctx, dinput), *others
