"""Takes over matmuls into given memory, as hand-written passes such as a chunked loss make them."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from imbrex._dispatch.eligibility import unsupported_reason
from imbrex._dispatch.operator import PRECISION, operator
from imbrex._dispatch.routes import Result, is_recorded, route
from imbrex._dispatch.run import Run
from imbrex._ops.linear_gradients import is_column_major
from imbrex._ops.matmul import LEAST_PRODUCT, biased_product_work, product_flops, product_work, try_matmul
from imbrex._runtime.linear_precision import precision_for_result

_MOST_GATHERED, _FEWEST_LINES = 3 << 20, 1024


def _as_layer_gradient(run: Run, out: Tensor, input: Tensor, other: Tensor) -> None:
    """Multiplies as a layer's backward pass does, which skips the rows of zeros that tokens with no loss leave."""
    if is_column_major(input):
        run("linear_backward", dout=input.T, input=other, dweight=out)
    else:
        run("linear_backward", dout=input, weight=other, dinput=out)


@operator(
    f"matmul_into(Tensor(a!) out, Tensor input, Tensor other, {PRECISION}) -> ()",
    "matmul",
    flops=lambda out, input: product_flops(out, input),
    can_be_planned=False,
)
def matmul_into(run: Run, out: Tensor, input: Tensor, other: Tensor) -> None:
    """Multiplies in parts, since the rows that are kept are gathered, and should fit the workspace that is reused."""
    if not run.has_data:
        return
    step = max(_FEWEST_LINES, _MOST_GATHERED // max(1, len(out)))
    if input.shape[1] <= max(step, out.shape[1]) or out.dtype != torch.float32:
        for out_part, other_part in zip(out.split(step, 1), other.split(step, 1), strict=True):
            _as_layer_gradient(run, out_part, input, other_part)
        return
    term = torch.empty_like(out.zero_())
    for input_part, other_part in zip(input.split(step, 1), other.split(step), strict=True):
        _as_layer_gradient(run, term, input_part, other_part)
        out.add_(term)


def _product_into(out: Tensor, input: Tensor, other: Tensor) -> Result:
    if reason := unsupported_reason(input, other, out, family="gemm"):
        return reason
    if not input.dim() == other.dim() == 2 or input.shape[1] != len(other) or out.shape != (len(input), other.shape[1]):
        return "the sizes do not fit"
    if not input.dtype == other.dtype == out.dtype or is_recorded((input, other, out), {}) or is_dynamo_compiling():
        return "no kernel in place for different types, under autograd, or in a graph"
    storage, *others = (tensor.untyped_storage().data_ptr() for tensor in (out, input, other))
    if storage in others or out.stride(1) != 1 or out.stride(0) < out.shape[1]:
        return "no kernel for a result that overlaps, or is not row-major"
    precision = precision_for_result(input, out.dtype)
    matmul_into(out, input, other, "high" if precision == "int8" else precision)
    torch.autograd.graph.increment_version(out)
    return out


@route("matmul", [torch.mm, Tensor.mm], 4 * LEAST_PRODUCT, product_work, "gemm")
def try_mm(input: Tensor, mat2: Tensor, *more: Any, **options: Any) -> Result:
    if more or not input.dim() == mat2.dim() == 2:
        return "they are not two matrices"
    if options.keys() == {"out"} and isinstance(options["out"], Tensor):
        return _product_into(options["out"], input, mat2)
    return try_matmul(input, mat2, **options)


@route("matmul", [Tensor.addmm_], 16 * LEAST_PRODUCT, biased_product_work, "gemm")
def try_addmm_(input: Tensor, mat1: Tensor, mat2: Tensor, *more: Any, beta: Any = 1, alpha: Any = 1) -> Result:
    """Takes the call with which a hand-written backward pass accumulates a gradient."""
    if more or beta != 1 or input.dtype != torch.float32 or is_recorded((input,), {}):
        return "no kernel for beta, under autograd, or for a sum that is not float32"
    term = unsupported_reason(input) or _product_into(input.new_empty(input.shape), mat1, mat2)
    return term if isinstance(term, str) else input.add_(term, alpha=alpha)
