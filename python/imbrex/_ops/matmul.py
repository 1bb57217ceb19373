"""Takes over matmuls, with batches that broadcast."""

import math
from typing import Any

import torch
from torch import Tensor

from imbrex._dispatch.eligibility import autocast, mismatch, unsupported_option, unsupported_reason
from imbrex._dispatch.operator import PRECISION, Gradients, operator
from imbrex._dispatch.routes import Result, larger, route
from imbrex._dispatch.run import Run
from imbrex._dispatch.strides import broadcast
from imbrex._ops.arithmetic import add, save_factors, sum_to
from imbrex._runtime.precision import current_precision, without_fp8

LEAST_PRODUCT = 1 << 21  # It counts multiply-adds.
_FEW_ROWS = 16  # Up to here, reading a weight takes longer than multiplying by it, on any unit.


def has_few_rows(input: Tensor) -> bool:
    return input.dim() > 0 and input.numel() <= _FEW_ROWS * input.shape[-1]


def product_flops(outputs: Tensor, input: Tensor) -> int:
    return 2 * outputs.numel() * input.shape[-1]


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


@operator(
    f"matmul(Tensor input, Tensor other, {PRECISION}) -> Tensor", "matmul", flops=product_flops, stock=torch.matmul
)
def matmul(run: Run, input: Tensor, other: Tensor) -> Tensor:
    """Both have two or more dimensions."""
    out = run.empty((*broadcast(input.shape[:-2], other.shape[:-2]), *input.shape[-2:-1], *other.shape[-1:]))
    run("matmul", input=input, other=other, out=out)
    return out


@matmul.gradient(save_factors)
def _(ctx: Any, dout: Tensor) -> Gradients:
    input, other = ctx.saved_tensors
    return {
        "input": None if other is None else sum_to(matmul(dout, other.mT, ctx.precision), ctx.input_shape),
        "other": None if input is None else sum_to(matmul(input.mT, dout, ctx.precision), ctx.other_shape),
    }


def product_work(*args: Any, **options: Any) -> int:
    """Counts multiply-adds, where a few rows count for more: they still have to read all of the other factor."""
    input, other = args[:2] if len(args) > 1 else [*args, *(v for v in options.values() if isinstance(v, Tensor))][:2]
    shape = other.shape
    terms = input.shape[-1] * (math.prod(shape[:-2]) if len(shape) > 2 else 1)
    return (input.numel() // larger(terms, 1) + 16) * other.numel()  # type: ignore[no-any-return]


def biased_product_work(input: Any, *args: Any, **options: Any) -> int:
    return product_work(*args, **options)


@route("matmul", [torch.matmul, Tensor.matmul, Tensor.__matmul__], 4 * LEAST_PRODUCT, product_work, "gemm")
def try_matmul(input: Tensor, other: Tensor, **options: Any) -> Result:
    input, other = autocast(input, other)
    if (
        reason := unsupported_reason(input, other, family="gemm")
        or mismatch(input, other)
        or unsupported_option(options)
    ):
        return reason
    for name, operand in ("input", input), ("other", other):
        if operand.dim() == 0:
            raise RuntimeError(f"matmul: {name} must have 1 or more dimensions, but has shape []")
    if other.dim() == 1:
        return try_matmul(input, other.unsqueeze(-1)).squeeze(-1)
    precision = without_fp8(current_precision())
    if input.dim() == 1:
        return matmul(input.unsqueeze(0), other, precision).squeeze(-2)
    if input.dim() > 2 and other.dim() == 2:  # One matmul needs no gradient of `other` for each of the batch.
        return matmul(as_matrix(input), other, precision).view(*input.shape[:-1], other.shape[-1])
    return matmul(input, other, precision)


@route("matmul", [torch.bmm, Tensor.bmm], 4 * LEAST_PRODUCT, product_work, "gemm")
def try_bmm(input: Tensor, mat2: Tensor, *more: Any, **options: Any) -> Result:
    is_batch = input.dim() == mat2.dim() == 3 and input.shape[0] == mat2.shape[0] and not more
    return try_matmul(input, mat2, **options) if is_batch else "they are not two equal batches"


@route("matmul", [torch.baddbmm, Tensor.baddbmm], 4 * LEAST_PRODUCT, biased_product_work, "gemm")
def try_baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *more: Any, beta: Any = 1, alpha: Any = 1, **options: Any
) -> Result:
    if more or beta != 1 or type(alpha) not in (int, float) or input.dim() > 3:
        return "no kernel for beta"
    input, batch1, batch2 = autocast(input, batch1, batch2)
    product = unsupported_reason(input) or mismatch(input, batch1) or try_bmm(batch1, batch2, **options)
    if isinstance(product, str) or broadcast(product.shape, input.shape) != product.shape:
        return product if isinstance(product, str) else "the input does not broadcast to the product"
    return add(input, product, float(alpha)).contiguous()
