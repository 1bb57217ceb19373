"""Fuses linear layers with their neighbours, for traced graphs."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.operator import PRECISION, Gradients, operator, stock_gradients
from imbrex._dispatch.run import Run
from imbrex._ops import activation
from imbrex._ops.arithmetic import add
from imbrex._ops.linear import empty_result, linear
from imbrex._ops.linear_gradients import (
    backward_flops,
    empty_gradients,
    is_column_major,
    layer_gradients,
    save_layer,
    save_layers,
    saved_layers,
)
from imbrex._ops.matmul import product_flops
from imbrex._runtime.target import is_gpu


@operator(
    f"linear_activate(Tensor input, Tensor weight, Tensor? bias, str function, {PRECISION}) -> (Tensor, Tensor)",
    lambda function: ["linear", *activation.names(None, function)],
    flops=lambda input, weight: 2 * input.numel() * weight.shape[0],
    skippable=("out",),
)
def linear_activate(
    run: Run, input: Tensor, weight: Tensor, bias: Tensor | None, function: str
) -> tuple[Tensor, Tensor]:
    """Returns the layer's result, before and after the activation."""
    out, activated = empty_result(run, input, weight), empty_result(run, input, weight)
    if input.dtype.itemsize == 4 or is_gpu(input.device):
        run("linear_activate", input=input, weight=weight, bias=bias, function=function, out=out, activated=activated)
    else:  # The fused kernel would activate the result before it is rounded, and a layer with an adapter does not.
        run("linear", input=input, weight=weight, bias=bias, out=out)
        run("activate", function=function, input=out, out=activated)
    return out, activated


def _save_linear_activate(
    ctx: Any, outputs: tuple[Tensor, Tensor], input: Tensor, weight: Tensor, function: str
) -> None:
    (out, _), ctx.function = outputs, function
    save_layer(ctx, input, weight, others=[out])


@linear_activate.gradient(_save_linear_activate, outputs=2)
def _(ctx: Any, dout: Tensor | None, dactivated: Tensor | None) -> Gradients:
    saved = saved_layers(ctx)
    if dactivated is not None:
        (out,) = saved.others
        through, _ = activation.activate_backward(dactivated, out, None, ctx.function)
        dout = through if dout is None else add(dout, through, 1.0)
    assert dout is not None
    dinput, dweight, dbias = layer_gradients(ctx, saved, dout, ctx.needs.weight, ctx.needs.bias)
    return {"input": dinput, "weight": dweight, "bias": dbias}


_ACTIVATED = "Tensor input, Tensor? gain, str function, Tensor weight"


@operator(
    f"activated_linear(Tensor value, {_ACTIVATED}, Tensor? bias, {PRECISION}) -> Tensor", "linear", flops=product_flops
)
def activated_linear(
    run: Run, value: Tensor, input: Tensor, gain: Tensor | None, function: str, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Computes `linear(value, weight, bias)`, given that `value` is `activate(input, gain, function)`, detached.

    The value is not saved: the backward pass computes it again while it differentiates the activation.
    """
    return linear.function(run, value, weight, bias)  # type: ignore[no-any-return]


def _stock_activated_backward(
    dout: Tensor, input: Tensor, gain: Tensor | None, function: str, weight: Tensor, wanted: list[bool]
) -> tuple[Tensor | None, ...]:
    def forward(input: Tensor, weight: Tensor, bias: Tensor, gain: Tensor | None) -> Tensor:
        return F.linear(activation.stock_activate(input, gain, function), weight.to(dout.dtype), bias.to(dout.dtype))

    wants_weight, wants_bias = wanted
    dinput, dweight, dbias, dgain = stock_gradients(forward, [input, weight, weight.new_zeros(len(weight)), gain], dout)
    return dinput, dweight if wants_weight else None, dbias if wants_bias else None, dgain


@operator(
    f"activated_linear_backward(Tensor dout, {_ACTIVATED}, bool[2] wanted, {PRECISION})"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    lambda gain, function: [*activation.names(gain, function), "linear"],
    flops=backward_flops,
    stock=_stock_activated_backward,
)
def activated_linear_backward(
    run: Run, dout: Tensor, input: Tensor, gain: Tensor | None, function: str, weight: Tensor, wanted: list[bool]
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of the input, then of the weight and the bias if they are `wanted`, then of the gain."""
    dinput, dweight, dbias = empty_gradients(
        run, input.shape, dout.shape[-1], [True, *wanted], is_column_major(weight), parameter_type=weight.dtype
    )
    dgain = None if gain is None else run.empty(gain.shape)
    run(
        "activated_linear_backward",
        dout=dout,
        function=function,
        input=input,
        gain=gain,
        weight=weight,
        dinput=dinput,
        dweight=dweight,
        dbias=dbias,
        dgain=dgain,
    )
    return dinput, dweight, dbias, dgain


def _save_activated_linear(ctx: Any, input: Tensor, gain: Tensor | None, function: str, weight: Tensor) -> None:
    ctx.function = function
    save_layers(ctx, input, [weight], reads_weights=True, others=[input, gain])


@activated_linear.gradient(_save_activated_linear)
def _(ctx: Any, dout: Tensor) -> Gradients:
    _, (weight,), (input, gain) = saved_layers(ctx)
    dinput, dweight, dbias, dgain = activated_linear_backward(
        dout, input, gain, ctx.function, weight, [ctx.needs.weight, ctx.needs.bias], ctx.precision
    )
    return {"input": dinput, "gain": dgain, "weight": dweight, "bias": dbias}


# Autograd differentiates no tensor in a list, so each layer has parameters of its own.
_PROJECTIONS = ("weight0", "bias0"), ("weight1", "bias1"), ("weight2", "bias2")


@operator(
    "projections(Tensor input, Tensor weight0, Tensor? bias0, Tensor weight1, Tensor? bias1,"
    f" Tensor? weight2, Tensor? bias2, {PRECISION}) -> (Tensor, Tensor, Tensor?)",
    lambda weight2: ["linear"] * (2 if weight2 is None else 3),
    flops=lambda outputs, input: sum(product_flops(out, input) for out in outputs if out is not None),
    skippable=("outs",),
)
def projections(
    run: Run,
    input: Tensor,
    weight0: Tensor,
    bias0: Tensor | None,
    weight1: Tensor,
    bias1: Tensor | None,
    weight2: Tensor | None,
    bias2: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Applies two or three linear layers to one input, whose gradient is accumulated as its matmuls are written."""
    weights = weight0, weight1, weight2
    outs = tuple([None if weight is None else empty_result(run, input, weight) for weight in weights])
    run("projections", input=input, weights=weights, biases=(bias0, bias1, bias2), outs=outs)
    return outs


def _save_projections(ctx: Any, input: Tensor, weight0: Tensor, weight1: Tensor, weight2: Tensor | None) -> None:
    weights = [weight0, weight1] if weight2 is None else [weight0, weight1, weight2]
    trained = [weight for weight, (name, _) in zip(weights, _PROJECTIONS, strict=False) if getattr(ctx.needs, name)]
    save_layers(ctx, input, weights, trained=trained, reads_weights=ctx.needs.input)


@projections.gradient(_save_projections, outputs=3)
def _(ctx: Any, *douts: Tensor | None) -> Gradients:
    saved, dinput = saved_layers(ctx), None
    gradients: Gradients = {}
    for layer, (dout, (weight, bias)) in enumerate(zip(douts, _PROJECTIONS, strict=True)):
        if dout is not None:
            dinput, gradients[weight], gradients[bias] = layer_gradients(
                ctx, saved, dout, getattr(ctx.needs, weight), getattr(ctx.needs, bias), layer, accumulated=dinput
            )
    return gradients | {"input": dinput}
