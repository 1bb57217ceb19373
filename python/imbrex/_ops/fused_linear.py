"""Linear layers fused with their neighbours, for the torch.compile back end."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.operator import PRECISION, operator, stock_gradients
from imbrex._dispatch.run import Run
from imbrex._ops import activation
from imbrex._ops.arithmetic import add
from imbrex._ops.linear import (
    backward_flops,
    empty_gradients,
    input_to_save,
    layer_flops,
    layer_gradients,
    lies_by_columns,
    linear,
)
from imbrex._ops.matmul import product_flops
from imbrex._runtime.native import native
from imbrex._runtime.target import is_gpu


@operator(
    f"linear_activate(Tensor input, Tensor weight, Tensor? bias, str function, {PRECISION}) -> (Tensor, Tensor)",
    lambda *args: ["linear", *activation.names(None, args[3])],
    flops=lambda outputs, *args: product_flops(outputs[0], *args),
)
def linear_activate(
    run: Run, input: Tensor, weight: Tensor, bias: Tensor | None, function: str
) -> tuple[Tensor, Tensor]:
    """Returns the layer's result, before and after the activation."""
    shape = (*input.shape[:-1], *weight.shape[:1])
    outputs = run.empty(shape), run.empty(shape)
    if input.dtype.itemsize == 4 or is_gpu(input.device):
        run(native.linear_activate, input, weight, bias, native.Activation[function], *outputs)
    else:  # The fused kernel would activate the result before it is rounded, and a layer with an adapter does not.
        run(native.linear, input, weight, bias, outputs[0])
        run(lambda: native.activate(activation.for_native(outputs[0], None, function), outputs[1]))
    return outputs


def _save_linear_activate(ctx: Any, outputs: tuple[Tensor, Tensor], *args: Any) -> None:
    (input, weight, _, ctx.function), needs = args, ctx.needs_input_grad
    ctx.by_columns = lies_by_columns(weight)
    ctx.save_for_backward(outputs[0], input_to_save(ctx, input, [weight] * needs[1]), weight if needs[0] else None)


@linear_activate.gradient(_save_linear_activate, outputs=2)
def _(ctx: Any, dout: Tensor | None, dactivated: Tensor | None) -> tuple[Tensor | None, ...]:
    out, input, weight = ctx.saved_tensors
    if dactivated is not None:
        through = activation.activate_backward(dactivated, out, None, ctx.function)[0]
        dout = through if dout is None else add(dout, through, 1.0)
    assert dout is not None
    return layer_gradients(ctx, dout, input, weight, ctx.needs_input_grad[2], ctx.by_columns)


_ACTIVATED = "Tensor input, Tensor? gain, str function, Tensor weight"


@operator(
    f"activated_linear(Tensor value, {_ACTIVATED}, Tensor? bias, {PRECISION}) -> Tensor", "linear", flops=layer_flops
)
def activated_linear(
    run: Run, value: Tensor, input: Tensor, gain: Any, function: str, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """`linear(value, weight, bias)`, given that `value` is `activate(input, gain, function)`, detached.

    The value is not saved: the backward pass computes it again while it differentiates the activation.
    """
    return linear.function(run, value, weight, bias)  # type: ignore[no-any-return]


def _stock_activated_backward(
    dout: Tensor, input: Tensor, gain: Tensor | None, function: str, weight: Tensor, wanted: list[bool]
) -> Any:
    def forward(input: Tensor, weight: Tensor, bias: Tensor, gain: Tensor | None) -> Tensor:
        return F.linear(activation.stock_activate(input, gain, function), weight, bias)

    dinput, dweight, dbias, dgain = stock_gradients(forward, [input, weight, weight.new_zeros(len(weight)), gain], dout)
    return dinput, dweight if wanted[0] else None, dbias if wanted[1] else None, dgain


@operator(
    f"activated_linear_backward(Tensor dout, {_ACTIVATED}, bool[2] wanted, {PRECISION})"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    lambda *args: [*activation.names(*args[2:4]), "linear"],
    flops=backward_flops,
    stock=_stock_activated_backward,
)
def activated_linear_backward(
    run: Run, dout: Tensor, input: Tensor, gain: Tensor | None, function: str, weight: Tensor, wanted: list[bool]
) -> tuple[Tensor | None, ...]:
    """The gradients of the input, then of the weight and the bias if they are `wanted`, then of the gain."""
    gradients = empty_gradients(run, input.shape, dout.shape[-1], [True, *wanted], lies_by_columns(weight))
    dgain = None if gain is None else run.empty(gain.shape)

    def launch() -> None:
        activated = activation.for_native(input, gain, function)
        native.activated_linear_backward(dout, activated, weight, native.LinearGradients(*gradients), dgain)

    run(launch)
    return *gradients, dgain


def _save_activated_linear(ctx: Any, out: Tensor, *args: Any) -> None:
    _, input, gain, ctx.function, weight, _ = args
    ctx.save_for_backward(input, gain, weight)


@activated_linear.gradient(_save_activated_linear)
def _(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    (input, gain, weight), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[4:6])
    dinput, dweight, dbias, dgain = activated_linear_backward(
        dout, input, gain, ctx.function, weight, wanted, ctx.precision
    )
    return None, dinput, dgain, None, dweight, dbias


def _layers(parameters: Any) -> list[tuple[Any, Any]]:
    return list(zip(parameters[::2], parameters[1::2], strict=True))


@operator(
    "projections(Tensor input, Tensor weight0, Tensor? bias0, Tensor weight1, Tensor? bias1,"
    f" Tensor? weight2, Tensor? bias2, {PRECISION}) -> (Tensor, Tensor, Tensor?)",
    lambda *args: ["linear"] * (2 + (args[5] is not None)),
    flops=lambda outputs, input, *_: sum(product_flops(out, input) for out in outputs if out is not None),
)
def projections(run: Run, input: Tensor, *parameters: Tensor | None) -> tuple[Tensor | None, ...]:
    """Two or three linear layers on one input, whose gradient is summed as its products are written."""
    layers = [
        (w, bias, run.empty((*input.shape[:-1], *w.shape[:1]))) for w, bias in _layers(parameters) if w is not None
    ]
    run(lambda: native.projections(input, [native.Projection(*layer) for layer in layers]))
    return *(out for _, _, out in layers), *[None] * (3 - len(layers))


def _save_projections(ctx: Any, outputs: Any, input: Tensor, *parameters: Tensor | None) -> None:
    trained = [
        w for w, needs in zip(parameters[::2], ctx.needs_input_grad[1:7:2], strict=True) if needs and w is not None
    ]
    ctx.save_for_backward(input_to_save(ctx, input, trained), *parameters[::2])


@projections.gradient(_save_projections, outputs=3)
def _(ctx: Any, *douts: Tensor | None) -> tuple[Tensor | None, ...]:
    (input, *weights), needs = ctx.saved_tensors, ctx.needs_input_grad
    dinput, dparameters = None, []
    for dout, weight, (of_weight, of_bias) in zip(douts, weights, _layers(needs[1:7]), strict=True):
        dweight = dbias = None
        if dout is not None:
            x, w = input if of_weight else None, weight if needs[0] else None
            dinput, dweight, dbias = layer_gradients(ctx, dout, x, w, of_bias, lies_by_columns(weight), dinput)
        dparameters += [dweight, dbias]
    return dinput, *dparameters
