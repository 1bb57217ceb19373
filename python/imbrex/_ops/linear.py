"""Takes over the linear layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.eligibility import autocast, mismatch, unsupported_option, unsupported_reason
from imbrex._dispatch.operator import PRECISION, Gradients, operator
from imbrex._dispatch.routes import Result, route
from imbrex._dispatch.run import Run
from imbrex._ops.linear_gradients import layer_gradients, save_layer, saved_layers
from imbrex._ops.matmul import LEAST_PRODUCT, as_matrix, biased_product_work, product_flops, product_work
from imbrex._runtime.linear_precision import linear_precision

SIGNATURE = f"(Tensor input, Tensor weight, Tensor? bias, {PRECISION}) -> Tensor"


def empty_result(run: Run, input: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Allocates a layer's result. A weight of the wrong rank is left for the native call to refuse, by name."""
    return run.empty((*input.shape[:-1], *weight.shape[:1]), None, dtype)


@operator(f"linear{SIGNATURE}", "linear", flops=product_flops)
def linear(run: Run, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = empty_result(run, input, weight)
    run("linear", input=input, weight=weight, bias=bias, out=out)
    return out


def save(ctx: Any, input: Tensor, weight: Tensor) -> None:
    save_layer(ctx, input, weight)


@linear.gradient(save)
def backward(ctx: Any, dout: Tensor) -> Gradients:
    dinput, dweight, dbias = layer_gradients(ctx, saved_layers(ctx), dout, ctx.needs.weight, ctx.needs.bias)
    return {"input": dinput, "weight": dweight, "bias": dbias}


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
