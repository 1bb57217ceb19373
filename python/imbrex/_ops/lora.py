"""A frozen linear layer with a low-rank adapter, for the torch.compile back end."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from imbrex._ops.linear import shared_gradient
from imbrex._ops.operator import PRECISION, operator, stock_gradients
from imbrex._ops.run import Run
from imbrex._runtime.native import native

# `dropped` is the adapter's input, if that is not the layer's.
_LAYER = "Tensor input, Tensor? dropped, Tensor down, Tensor up, Tensor weight"


def _flops(input: Tensor, *weights: Tensor) -> int:
    return 2 * input.numel() // max(1, input.shape[-1]) * sum(weight.numel() for weight in weights)


@operator(
    f"lora_linear({_LAYER}, Tensor? bias, {PRECISION}) -> (Tensor, Tensor)",
    lambda *_: ["linear", "lora"],
    flops=lambda _, *args: _flops(args[0], *args[2:5]),
)
def lora_linear(
    run: Run, input: Tensor, dropped: Tensor | None, down: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`linear(input, weight, bias) + linear(hidden, up)`, and `hidden`, which is `linear(dropped or input, down)`."""
    out, hidden = (run.empty((*input.shape[:-1], *matrix.shape[:1])) for matrix in (weight, down))
    run(lambda: native.lora_linear(input, weight, bias, native.Lora(dropped, down, up, hidden), out))
    return out, hidden


def _stock_backward(dout: Tensor, hidden: Tensor, of_input: bool, *layer: Any) -> tuple[Tensor | None, ...]:
    def forward(input: Tensor, dropped: Tensor | None, down: Tensor, up: Tensor) -> Tensor:
        return F.linear(input, layer[4]) + F.linear(F.linear(input if dropped is None else dropped, down), up)

    gradients = stock_gradients(forward, layer[:4], dout)
    return gradients if of_input else (None, None, *gradients[2:])


@operator(
    f"lora_linear_backward(Tensor dout, Tensor hidden, bool of_input, {_LAYER}, {PRECISION})"
    " -> (Tensor?, Tensor?, Tensor, Tensor)",
    lambda *_: ["linear", "lora"],
    flops=lambda _, *args: _flops(args[3], *args[5:7], args[6], *(args[5], args[7]) * args[2]),
    stock=_stock_backward,
)
def lora_linear_backward(run: Run, dout: Tensor, hidden: Tensor, of_input: bool, *layer: Any) -> tuple[Any, ...]:
    """The gradients of the layer's first four tensors."""
    input, dropped, down, up, weight = layer
    gradients = (
        *(run.empty(input.shape) if of_input and tensor is not None else None for tensor in (input, dropped)),
        run.empty(down.shape),
        run.empty(up.shape, (1, len(up))),  # by columns, so that its product has few rows and reads `dout` in place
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
    ctx.is_leaf = input.is_leaf
    # The layer is linear in its input, so only the adapter's is needed, and gives the other its shape.
    ctx.save_for_backward(outputs[1], input if dropped is None else dropped, *args[1:5])


@lora_linear.gradient(_save)
def _(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    hidden, *layer = ctx.saved_tensors
    dinput, *others = lora_linear_backward(dout, hidden, any(ctx.needs_input_grad[:2]), *layer, ctx.precision)
    return shared_gradient(ctx, dinput), *others
