"""The linear layer, and a convolution that is one."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.eligibility import as_tuple, autocast, mismatch, unsupported_option, unsupported_reason
from imbrex._dispatch.operator import PRECISION, operator
from imbrex._dispatch.routes import Result, route
from imbrex._dispatch.run import Run
from imbrex._ops.arithmetic import contiguous
from imbrex._ops.matmul import LEAST_PRODUCT, as_matrix, biased_product_work, product_flops, product_work
from imbrex._runtime.gpu.self_test import linear_precision
from imbrex._runtime.native import native
from imbrex._runtime.pool import summable
from imbrex._torch_compat import is_legacy_batched

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]

_LAYER = f"(Tensor input, Tensor weight, Tensor? bias, {PRECISION}) -> Tensor"


class _Results(threading.local):
    is_repeating = False  # a compiled block's checkpoint is being computed again
    are_unread = False  # of the layer that it is at, which has only to save its arguments


results = _Results()


def layer_flops(*args: Any) -> int:
    return 0 if results.are_unread else product_flops(*args)


@operator(f"linear{_LAYER}", "linear", flops=layer_flops)
def linear(run: Run, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = run.empty((*input.shape[:-1], *weight.shape[:1]))
    if not results.are_unread:
        run(native.linear, input, weight, bias, out)
    return out


@operator(f"patch_linear{_LAYER}", "linear", flops=product_flops)
def patch_linear(run: Run, *args: Any) -> Any:
    """Always in full precision. Filters cancel most of a smooth patch, which magnifies the rounding of its pixels."""
    run(native.use_precision, "highest")
    return linear.function(run, *args)


def _stock_backward(
    dout: Tensor, input: Tensor | None, weight: Tensor | None, bias: bool, _: bool, so_far: Tensor | None
) -> Gradients:
    return (
        None if weight is None else dout @ weight if so_far is None else dout @ weight + so_far,
        None if input is None else as_matrix(dout).t() @ as_matrix(input),
        as_matrix(dout).sum(0) if bias else None,
    )


def backward_flops(gradients: Gradients, dout: Tensor, *_: Any) -> int:
    return sum(2 * dout.numel() * gradient.shape[-1] for gradient in gradients[:2] if gradient is not None)


def lies_by_columns(weight: Tensor) -> bool:
    return bool(weight.stride(-2) < weight.stride(-1))


def empty_gradients(
    run: Run,
    input_shape: Sequence[int],
    outputs: int,
    wanted: Sequence[bool],
    by_columns: bool,
    dtype: torch.dtype | None = None,
) -> Gradients:
    """A weight's gradient has to lie as the weight does, by rows or `by_columns`, or autograd copies it."""
    strides = (1, outputs) if by_columns else None
    return (
        run.empty(input_shape, None, dtype) if wanted[0] else None,
        run.empty((outputs, input_shape[-1]), strides, dtype, is_gradient=True) if wanted[1] else None,
        run.empty((outputs,), None, dtype) if wanted[2] else None,
    )


_BACKWARD = "Tensor dout, Tensor? input, Tensor? weight, bool bias, bool by_columns, Tensor? so_far"


@operator(
    f"linear_backward({_BACKWARD}, {PRECISION}) -> (Tensor?, Tensor?, Tensor?)",
    "linear",
    flops=backward_flops,
    stock=_stock_backward,
)
def linear_backward(
    run: Run,
    dout: Tensor,
    input: Tensor | None,
    weight: Tensor | None,
    bias: bool,
    by_columns: bool,
    so_far: Tensor | None,
    features: int | None = None,
) -> Gradients:
    """Each of `input` and `weight` that is given yields the other's gradient. The input's is added to `so_far`."""
    if features is None:
        features = input.shape[-1] if input is not None else 0 if weight is None else weight.shape[-1]
    wanted = weight is not None, input is not None, bias
    gradients = empty_gradients(run, (*dout.shape[:-1], features), dout.shape[-1], wanted, by_columns)
    run(lambda: native.linear_backward(dout, input, weight, native.LinearGradients(*gradients), so_far))
    return gradients


@operator(
    f"round_input(Tensor input, Tensor weight, int bytes, {PRECISION}) -> (Tensor, Tensor)",
    "round to int8",
    is_call=False,
)
def round_input(run: Run, input: Tensor, weight: Tensor, bytes: int) -> tuple[Tensor, Tensor]:
    """Also returns whether the rounded input can stand for the input."""
    rounded, is_usable = run.empty((bytes,), dtype=torch.uint8), run.empty((), dtype=torch.bool)
    run(lambda: is_usable.fill_(native.round_input(input, weight, rounded)))
    return rounded, is_usable


rounded_linear_backward = operator(
    f"rounded_linear_backward({_BACKWARD}, int features, {PRECISION}) -> (Tensor?, Tensor?, Tensor?)",
    "linear",
    flops=backward_flops,
)(linear_backward.function)


def input_to_save(ctx: Any, input: Tensor, weights: Sequence[Tensor]) -> Tensor | None:
    """For these weights' gradients: the input itself, or in int8 a quarter as much. Prepares `layer_gradients`."""
    ctx.features, ctx.is_leaf = input.shape[-1], input.is_leaf
    if not weights or ctx.precision != "int8" or not native.are_plain((input, *weights)):
        return input if weights else None
    native.use_precision("int8")
    kinds = {(native.rounded_input_bytes(input, weight), lies_by_columns(weight)) for weight in weights}
    bytes = kinds.pop()[0]
    if not bytes or kinds:
        return input
    rounded, is_usable = round_input.constant(input, weights[0], bytes, "int8")
    return rounded if is_usable else input


def layer_gradients(
    ctx: Any,
    dout: Tensor,
    input: Tensor | None,
    weight: Tensor | None,
    bias: bool,
    by_columns: bool,
    so_far: Tensor | None = None,
) -> Gradients:
    if input is None or input.dtype != torch.uint8:
        dinput, dweight, dbias = linear_backward(dout, input, weight, bias, by_columns, so_far, ctx.precision)
    elif torch.is_grad_enabled() or is_legacy_batched(dout):
        raise RuntimeError(
            'A linear layer at precision="int8" keeps its input in 8 bits, so it has no second derivative,'
            " and takes no batched gradients"
        )
    else:
        arguments = dout, input, weight, bias, by_columns, so_far, ctx.features, ctx.precision
        dinput, dweight, dbias = rounded_linear_backward(*arguments)
    return shared_gradient(ctx, dinput), dweight, dbias


def shared_gradient(ctx: Any, dinput: Tensor | None) -> Tensor | None:
    """Other layers may share the input. A leaf keeps its gradient, which must then be an ordinary tensor."""
    return dinput if dinput is None or ctx.is_leaf else summable(dinput)


def _save(ctx: Any, out: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    needs, ctx.by_columns = ctx.needs_input_grad, lies_by_columns(weight)
    ctx.save_for_backward(input_to_save(ctx, input, [weight] * needs[1]), weight if needs[0] else None)


@linear.gradient(_save)
@patch_linear.gradient(_save)
def _(ctx: Any, dout: Tensor) -> Gradients:
    input, weight = ctx.saved_tensors
    return layer_gradients(ctx, dout, input, weight, ctx.needs_input_grad[2], ctx.by_columns)


@route("linear", [F.linear], LEAST_PRODUCT, product_work, "gemm")
def try_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Result:
    input, weight, bias = autocast(input, weight, bias)
    reason = unsupported_reason(input, weight, bias, family="gemm")
    if reason := reason or mismatch(input, weight, bias) or unsupported_option(options):
        return reason
    if weight.dim() == 1 or (bias is not None and (bias.dim() != 1 or bias.shape[0] == 1 != weight.shape[0])):
        return "no kernel for a weight that is a vector, or a bias that broadcasts"
    if not input.is_contiguous() and input.dim() > 2:  # stock saves this view or copy, and so allows edits of the input
        input = as_matrix(input).view(input.shape)
    return linear(input, weight, bias, linear_precision(input))


@route("linear", [torch.addmm, Tensor.addmm], LEAST_PRODUCT, biased_product_work, "gemm")
def try_addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *more: Any, beta: Any = 1, alpha: Any = 1, **options: Any
) -> Result:
    if more or beta != 1 or alpha != 1 or not mat1.dim() == mat2.dim() == 2:
        return "no kernel for alpha or beta"
    return try_linear(mat1, mat2.t(), input, **options)


def _pair(value: Any) -> tuple[Any, ...]:
    values = as_tuple(value)
    return values * 2 if len(values) == 1 else values


def _is_patch_embedding(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> bool:
    unpadded = padding == "valid" or _pair(padding) == (0, 0)
    return unpadded and groups == 1 and _pair(dilation) == (1, 1) and _pair(stride) == tuple(weight.shape[2:])


def _patch_work(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return input.numel() * weight.shape[0]


@route("linear", [F.conv2d], 1 << 16, _patch_work, "gemm", _is_patch_embedding)
def try_patch_embedding(input: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any, **__: Any) -> Result:
    """A `conv2d` whose stride equals its kernel, as a linear layer on the patches."""
    input, weight, bias = autocast(input, weight, bias)
    if reason := unsupported_reason(input, weight, bias, family="gemm") or mismatch(input, weight, bias):
        return reason
    height, width = weight.shape[2:]
    if input.dim() != 4 or input.shape[1] != weight.shape[1] or input.shape[2] < height or input.shape[3] < width:
        return "the input is not a batch of images that fit the kernel"
    patches = input.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
    rows = contiguous(patches).flatten(3)
    images = patch_linear(rows, weight.flatten(1), bias, linear_precision(input, has_fp8=False)).permute(0, 3, 1, 2)
    channels_last = any(t.shape[1] > 1 and t.stride(1) < t.stride(3) for t in (input, weight))
    return images if channels_last else contiguous(images)
