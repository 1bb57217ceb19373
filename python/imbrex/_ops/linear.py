"""Takes over the linear layer."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.eligibility import autocast, autocast_type, mismatch, unsupported_option, unsupported_reason
from imbrex._dispatch.operator import PRECISION, Gradients, operator
from imbrex._dispatch.routes import Result, is_recorded, route
from imbrex._dispatch.run import Run
from imbrex._ops.linear_gradients import layer_gradients, save_layer, saved_layers
from imbrex._ops.matmul import LEAST_PRODUCT, as_matrix, biased_product_work, product_flops, product_work
from imbrex._runtime.linear_precision import linear_precision
from imbrex._runtime.target import has_cpu_kernels
from imbrex._torch_compat import base_of, is_any_autocast_enabled

SIGNATURE = f"(Tensor input, Tensor weight, Tensor? bias, {PRECISION}) -> Tensor"


def empty_result(run: Run, input: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Allocates a layer's result. A weight of the wrong rank is left for the native call to refuse, by name."""
    return run.empty((*input.shape[:-1], *weight.shape[:1]), None, dtype)


def _keeps_float32(input: Any, weight: Any, bias: Any) -> bool:
    """Says whether a layer under autocast takes its float32 parameters as they are, with an input that has been cast.

    A CPU's matmuls round a weight as they pack it, so a bfloat16 copy would only cost time, in both passes. At
    "highest" they would not round it, and would lose the unit for bfloat16.
    """
    if autocast_type(input) is not torch.bfloat16 or input.dtype is not torch.bfloat16 or not input.is_cpu:
        return False
    parameters = [weight] if bias is None else [weight, bias]
    if not all(isinstance(parameter, Tensor) and parameter.dtype is torch.float32 for parameter in parameters):
        return False
    return linear_precision(input, has_fp8=False) in ("high", "int8") and has_cpu_kernels(input.device)


def autocast_parameters(input: Any, weight: Any, bias: Any) -> Sequence[Any]:
    """Returns the weight and the bias as every form of the layer takes them. Autocast has already cast `input`."""
    return (weight, bias) if _keeps_float32(input, weight, bias) else autocast(input, weight, bias)[1:]


def autocast_layer(input: Any, weight: Any, bias: Any) -> Sequence[Any]:
    (input,) = autocast(input)
    return input, *autocast_parameters(input, weight, bias)


def _safe_to_save(input: Tensor, weight: Tensor) -> Tensor:
    """Copies an uncast weight that is no parameter, or that autograd may not save.

    Autocast would have saved a copy. So a program may update a buffer, such as a memory bank, before its backward pass.
    """
    if weight.dtype is input.dtype or not is_recorded((input,), {}) or torch.compiler.is_compiling():
        return weight
    owner = weight if (base := base_of(weight)) is None else base
    is_buffer = type(owner) is Tensor and not owner.requires_grad
    return weight.clone() if is_buffer or weight.is_inference() else weight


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
    if is_any_autocast_enabled():
        input, weight, bias = autocast_layer(input, weight, bias)
    if reason := unsupported_reason(input, weight, bias, family="gemm"):
        return reason
    if (reason := mismatch(input, weight, bias)) and not _keeps_float32(input, weight, bias):
        return reason
    if reason := unsupported_option(options):
        return reason
    if weight.dim() == 1 or (bias is not None and (bias.dim() != 1 or bias.shape[0] == 1 != weight.shape[0])):
        return "no kernel for a weight that is a vector, or a bias that broadcasts"
    if not input.is_contiguous() and input.dim() > 2:  # stock saves this view or copy, and so allows edits of the input
        input = as_matrix(input).view(input.shape)
    return linear(input, _safe_to_save(input, weight), bias, linear_precision(input))


@route("linear", [torch.addmm, Tensor.addmm], LEAST_PRODUCT, biased_product_work, "gemm")
def try_addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *more: Any, beta: Any = 1, alpha: Any = 1, **options: Any
) -> Result:
    if more or beta != 1 or alpha != 1 or not mat1.dim() == mat2.dim() == 2:
        return "no kernel for alpha or beta"
    return try_linear(mat1, mat2.t(), input, **options)
