"""Computes a linear layer whose frozen weight is stored in narrow blocks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import FLOATS, autocast_type, unsupported_reason
from imbrex._dispatch.operator import PRECISION, Gradients, ImbrexFunction, operator
from imbrex._dispatch.run import Run
from imbrex._ops.arithmetic import sum_to
from imbrex._ops.linear import empty_result
from imbrex._ops.linear_gradients import input_gradient, save_layers, saved_layers
from imbrex._ops.matmul import has_few_rows, product_flops
from imbrex._ops.quantized_format import stock_dequantize
from imbrex._runtime.counters import record_fallback
from imbrex._runtime.linear_precision import precision_for_result
from imbrex._runtime.matrix_units import why_left_to_stock
from imbrex._runtime.native import IS_OFF, is_forced
from imbrex._runtime.target import has_cpu_kernels


@operator("dequantize(Tensor blocks, SymInt columns, ScalarType dtype) -> Tensor", "dequantize")
def dequantize(run: Run, blocks: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    weight = run.empty((blocks.shape[0], columns), dtype=dtype)
    run("dequantize", blocks=blocks, weight=weight)
    return weight


def widened_weight(blocks: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    if has_cpu_kernels(blocks.device) and dtype in FLOATS and not IS_OFF:
        return dequantize(blocks, columns, dtype)  # type: ignore[no-any-return]
    return stock_dequantize(blocks, columns).to(dtype)


@operator(
    f"frozen_linear(Tensor input, Tensor blocks, Tensor? bias, ScalarType dtype, {PRECISION}) -> Tensor",
    "linear",
    flops=product_flops,
)
def _on_blocks(run: Run, input: Tensor, blocks: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = empty_result(run, input, blocks, dtype)
    run("frozen_linear", input=input, weight=blocks, bias=bias, out=out)
    return out


def _stock_backward(dout: Tensor, blocks: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return (dout.float() @ stock_dequantize(blocks, columns)).to(dtype)


@operator(
    f"frozen_linear_backward(Tensor dout, Tensor blocks, SymInt columns, ScalarType dtype, {PRECISION}) -> Tensor",
    "linear",
    flops=lambda outputs, dout: product_flops(outputs, dout),
    stock=_stock_backward,
)
def frozen_linear_backward(run: Run, dout: Tensor, blocks: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    dinput = run.empty((*dout.shape[:-1], columns), dtype=dtype)
    run("frozen_linear_backward", dout=dout, weight=blocks, dinput=dinput)
    return dinput


@_on_blocks.gradient(lambda ctx, input, blocks: save_layers(ctx, input, [blocks], reads_weights=ctx.needs.input))
def _(ctx: Any, dout: Tensor) -> Gradients:
    (blocks,), needs = saved_layers(ctx).weights, ctx.needs
    dinput = frozen_linear_backward(dout, blocks, ctx.features, ctx.input_type, ctx.precision) if needs.input else None
    return {"input": input_gradient(ctx, dinput), "bias": sum_to(dout, dout.shape[-1:]) if needs.bias else None}


class _WidenedLinear(ImbrexFunction):
    """Multiplies with stock's kernel. Each pass widens the weight for itself, so that only the blocks are saved."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, blocks: Tensor, bias: Tensor | None) -> Tensor:
        ctx.columns = input.shape[-1]
        ctx.save_for_backward(blocks)
        weight = widened_weight(blocks, ctx.columns, input.dtype)
        with compat.without_overrides():  # Our own mode would count the call a second time.
            return F.linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (needs_input, _, needs_bias), (blocks,) = ctx.needs_input_grad, ctx.saved_tensors
        dinput = dout @ widened_weight(blocks, ctx.columns, dout.dtype) if needs_input else None
        return dinput, None, dout.reshape(-1, dout.shape[-1]).sum(0) if needs_bias else None


def frozen_linear(input: Tensor, blocks: Tensor, bias: Tensor | None, dtype: torch.dtype, precision: str) -> Tensor:
    """Multiplies by the blocks, unless stock has a matrix unit for `dtype`, which is faster than our float32 one."""
    # Decoding skips the question. A compiler asks it first, since a look at the sizes ties its graph to them.
    is_decoding = not is_dynamo_compiling() and has_few_rows(input)
    reason = "" if is_decoding else why_left_to_stock(input.device, "gemm", dtype)
    if not reason or precision == "int8" or is_forced() or has_few_rows(input):
        return _on_blocks(input, blocks, bias, dtype, precision)  # type: ignore[no-any-return]
    record_fallback("linear", reason)
    return _WidenedLinear.apply(input.to(dtype), blocks, None if bias is None else bias.to(dtype))  # type: ignore[no-any-return]


def quantized_linear(input: Tensor, blocks: Tensor, columns: int, bias: Tensor | None) -> Tensor:
    """The result has the input's type, or autocast's."""
    reason = unsupported_reason(input, blocks, bias)
    if not reason and not has_cpu_kernels(input.device):
        reason = "no kernel for quantised weights on this target"
    if reason or input.dim() == 0 or input.shape[-1] != columns:
        record_fallback("linear", reason or "the sizes do not fit")
        return F.linear(input, stock_dequantize(blocks, columns).to(input.dtype), bias)
    dtype = autocast_type(input) or input.dtype
    return frozen_linear(input, blocks, bias, dtype, precision_for_result(input, dtype))
