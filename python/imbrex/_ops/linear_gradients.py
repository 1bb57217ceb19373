"""Holds what every kind of linear layer shares: what it saves for its backward pass, and that pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._dispatch.operator import PRECISION, operator
from imbrex._dispatch.run import Run, on_cpu
from imbrex._ops.matmul import as_matrix
from imbrex._runtime.modes import active_recorder
from imbrex._runtime.native import native
from imbrex._runtime.pool import for_accumulation
from imbrex._torch_compat import is_legacy_batched, is_transforming

LayerGradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # These are the input's, weight's and bias's.


def is_column_major(weight: Tensor) -> bool:
    return bool(weight.stride(-2) < weight.stride(-1))


def empty_gradients(
    run: Run,
    input_shape: Sequence[int],
    outputs: int,
    wanted: Sequence[bool],
    column_major: bool,
    dtype: torch.dtype | None = None,
    parameter_type: torch.dtype | None = None,
) -> LayerGradients:
    """Allocates those that are wanted. A weight's gradient needs the weight's layout, or autograd copies it.

    The weight's and the bias's have `parameter_type`, if that differs from the input's `dtype`.
    """
    wants_input, wants_weight, wants_bias = wanted
    strides = (1, outputs) if column_major else None
    return (
        run.empty(input_shape, None, dtype) if wants_input else None,
        run.empty((outputs, input_shape[-1]), strides, parameter_type or dtype, is_gradient=True)
        if wants_weight
        else None,
        run.empty((outputs,), None, parameter_type or dtype) if wants_bias else None,
    )


def backward_flops(outputs: Sequence[Tensor | None], dout: Tensor) -> int:
    dinput, dweight, *_ = outputs
    return sum(2 * dout.numel() * gradient.shape[-1] for gradient in (dinput, dweight) if gradient is not None)


def _stock_backward(
    dout: Tensor,
    input: Tensor | None,
    weight: Tensor | None,
    wants_bias: bool,
    column_major: bool,
    accumulated: Tensor | None,
    features: int,
    parameter_type: torch.dtype,
) -> LayerGradients:
    dinput = None if weight is None else dout @ weight.to(dout.dtype)
    return (
        dinput if dinput is None or accumulated is None else dinput + accumulated,
        None if input is None else (as_matrix(dout).t() @ as_matrix(input)).to(parameter_type),
        as_matrix(dout).sum(0).to(parameter_type) if wants_bias else None,
    )


@operator(
    "linear_backward(Tensor dout, Tensor? input, Tensor? weight, bool wants_bias, bool column_major,"
    f" Tensor? accumulated, SymInt features, ScalarType parameter_type, {PRECISION}) -> (Tensor?, Tensor?, Tensor?)",
    "linear",
    flops=backward_flops,
    stock=_stock_backward,
)
def linear_backward(
    run: Run,
    dout: Tensor,
    input: Tensor | None,
    weight: Tensor | None,
    wants_bias: bool,
    column_major: bool,
    accumulated: Tensor | None,
    features: int,
    parameter_type: torch.dtype,
) -> LayerGradients:
    """Each of `input` and `weight` that is given yields the other's gradient. The input's is added to `accumulated`.

    `input` may be what `round_input` made of it, which no longer shows that it had `features` columns.
    """
    wanted = weight is not None, input is not None, wants_bias
    dinput, dweight, dbias = empty_gradients(
        run, (*dout.shape[:-1], features), dout.shape[-1], wanted, column_major, parameter_type=parameter_type
    )
    run(
        "linear_backward",
        dout=dout,
        input=input,
        weight=weight,
        accumulated=accumulated,
        dinput=dinput,
        dweight=dweight,
        dbias=dbias,
    )
    return dinput, dweight, dbias


@operator(
    f"round_input(Tensor input, Tensor weight, int bytes, {PRECISION}) -> (Tensor, Tensor)",
    "round to int8",
    is_call=False,
    can_be_planned=False,
)
def round_input(run: Run, input: Tensor, weight: Tensor, bytes: int) -> tuple[Tensor, Tensor]:
    """Returns the input in int8, packed for the weight's gradient, and whether that can stand for the input."""
    rounded, is_usable = run.empty((bytes,), dtype=torch.uint8), run.empty((), dtype=torch.bool)
    if run.has_data:
        is_usable.fill_(run("round_input", input=input, weight=weight, rounded=rounded))
    return rounded, is_usable


def _can_be_int8(input: Tensor, weight: Tensor) -> bool:
    """Says whether a fake input has an int8 form when it has many rows. A plan then chooses for each call."""
    sizes = [int(size) for size in weight.shape]
    with compat.without_dispatch_modes():
        input, weight = (torch.empty((), dtype=t.dtype, device="cpu") for t in (input, weight))
        input, weight = input.expand(1 << 16, sizes[1]), weight.expand(sizes)
        return bool(on_cpu(input.dtype, "int8")("rounded_input_bytes", input=input, weight=weight))


def input_to_save(input: Tensor, trained: Sequence[Tensor], precision: str) -> Tensor | None:
    """Returns what the gradients of the `trained` weights need: the input, or its int8 form, which is uint8."""
    if not trained:
        return None
    if precision == "int8" and (recorder := active_recorder()) and _can_be_int8(input, trained[0]):
        return recorder.keep_input(input, trained, precision)
    if precision != "int8" or not native.are_plain((input, *trained)):
        return input
    run = on_cpu(input.dtype, precision)
    packings = {(run("rounded_input_bytes", input=input, weight=weight), is_column_major(weight)) for weight in trained}
    bytes, _ = packings.pop()
    if bytes == 0 or packings:  # Either the matmul is not in int8, or no one packing suits all the weights.
        return input
    rounded, is_usable = round_input.constant(input, trained[0], bytes, precision)
    return rounded if is_usable else input


class Saved(NamedTuple):
    input: Tensor | None  # It is there only if a weight is trained, and may be in its int8 form.
    weights: Sequence[Any]  # They are None unless the backward pass reads them.
    others: Sequence[Any]


def save_layers(
    ctx: Any,
    input: Tensor,
    weights: Sequence[Tensor],
    *,
    trained: Sequence[Tensor] = (),
    reads_weights: bool,
    others: Sequence[Tensor | None] = (),
) -> None:
    """Saves what the backward pass of linear layers on one input needs, for `saved_layers` to unpack.

    The input serves only the gradients of the `trained` weights, and the weights serve only the input's.
    """
    ctx.features, ctx.input_type, ctx.is_leaf = input.shape[-1], input.dtype, input.is_leaf
    ctx.column_major, ctx.weight_types = [*map(is_column_major, weights)], [weight.dtype for weight in weights]
    kept = weights if reads_weights else [None] * len(weights)
    ctx.save_for_backward(input_to_save(input, trained, ctx.precision), *kept, *others)


def save_layer(ctx: Any, input: Tensor, weight: Tensor, others: Sequence[Tensor] = ()) -> None:
    """Does the same for an operator with one layer, whose parameters are named `input` and `weight`."""
    needs = ctx.needs
    save_layers(ctx, input, [weight], trained=[weight] * needs.weight, reads_weights=needs.input, others=others)


def saved_layers(ctx: Any) -> Saved:
    input, *rest = ctx.saved_tensors
    count = len(ctx.column_major)
    return Saved(input, rest[:count], rest[count:])


def layer_gradients(
    ctx: Any,
    saved: Saved,
    dout: Tensor,
    wants_weight: bool,
    wants_bias: bool,
    layer: int = 0,
    accumulated: Tensor | None = None,
) -> LayerGradients:
    """Runs the backward pass of one of the saved layers."""
    input, weight = saved.input if wants_weight else None, saved.weights[layer]
    is_rounded = input is not None and input.dtype == torch.uint8
    if is_rounded and (torch.is_grad_enabled() or is_transforming() or is_legacy_batched(dout)):
        raise RuntimeError(
            'A linear layer at precision="int8" keeps its input in 8 bits, so it has no second derivative,'
            " and takes no batched gradients"
        )
    dinput, dweight, dbias = linear_backward(
        dout,
        input,
        weight,
        wants_bias,
        ctx.column_major[layer],
        accumulated,
        ctx.features,
        ctx.weight_types[layer],
        ctx.precision,
    )
    return input_gradient(ctx, dinput), dweight, dbias


def input_gradient(ctx: Any, dinput: Tensor | None) -> Tensor | None:
    """Lets autograd add other layers' gradients to this one in place. A leaf keeps it, and needs an ordinary tensor."""
    return dinput if dinput is None or ctx.is_leaf else for_accumulation(dinput)
