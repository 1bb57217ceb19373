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
from imbrex._runtime.modes import observed
from imbrex._runtime.native import IS_OFF, is_forced
from imbrex._runtime.target import has_cpu_kernels

FORMAT = "Tensor? scales, str format"  # These follow the other arguments of each operator that reads blocks.


@operator(f"dequantize(Tensor blocks, SymInt columns, ScalarType dtype, {FORMAT}) -> Tensor", "dequantize")
def dequantize(
    run: Run, blocks: Tensor, columns: int, dtype: torch.dtype, scales: Tensor | None, format: str
) -> Tensor:
    weight = run.empty((*blocks.shape[:-2], columns), dtype=dtype)
    run("dequantize", blocks=blocks, block_scales=scales, format=format, weight=weight)
    return weight


def widened_weight(
    blocks: Tensor, columns: int, dtype: torch.dtype, scales: Tensor | None = None, format: str = ""
) -> Tensor:
    if has_cpu_kernels(blocks.device) and dtype in FLOATS and not IS_OFF:
        return dequantize(blocks, columns, dtype, scales, format)  # type: ignore[no-any-return]
    return stock_dequantize(blocks, columns, scales, format).to(dtype)


@operator("nested_scales(Tensor codes, Tensor levels, Tensor factors, Tensor offset) -> Tensor", "nested_scales")
def nested_scales(run: Run, codes: Tensor, levels: Tensor, factors: Tensor, offset: Tensor) -> Tensor:
    """Decodes scales that are quantised in their turn: scale `i` is `levels[codes[i]] * factors[i // 256] + offset`."""
    scales = run.empty(codes.shape, dtype=torch.float32)
    run("nested_scales", codes=codes, levels=levels, factors=factors, offset=offset, scales=scales)
    return scales


@operator(
    f"frozen_linear(Tensor input, Tensor blocks, Tensor? bias, ScalarType dtype, {FORMAT}, {PRECISION}) -> Tensor",
    "linear",
    flops=product_flops,
)
def linear_on_blocks(
    run: Run, input: Tensor, blocks: Tensor, bias: Tensor | None, dtype: torch.dtype, scales: Tensor | None, format: str
) -> Tensor:
    out = empty_result(run, input, blocks, dtype)
    run("frozen_linear", input=input, weight=blocks, block_scales=scales, format=format, bias=bias, out=out)
    return out


def _stock_backward(
    dout: Tensor, blocks: Tensor, columns: int, dtype: torch.dtype, scales: Tensor | None, format: str
) -> Tensor:
    return (dout.float() @ stock_dequantize(blocks, columns, scales, format)).to(dtype)


@operator(
    f"frozen_linear_backward(Tensor dout, Tensor blocks, SymInt columns, ScalarType dtype, {FORMAT}, {PRECISION})"
    " -> Tensor",
    "linear",
    flops=lambda outputs, dout: product_flops(outputs, dout),
    stock=_stock_backward,
)
def frozen_linear_backward(
    run: Run, dout: Tensor, blocks: Tensor, columns: int, dtype: torch.dtype, scales: Tensor | None, format: str
) -> Tensor:
    dinput = run.empty((*dout.shape[:-1], columns), dtype=dtype)
    run("frozen_linear_backward", dout=dout, weight=blocks, block_scales=scales, format=format, dinput=dinput)
    return dinput


def _save(ctx: Any, input: Tensor, blocks: Tensor, scales: Tensor | None, format: str) -> None:
    ctx.format = format
    save_layers(ctx, input, [blocks], reads_weights=ctx.needs.input, others=[scales if ctx.needs.input else None])


@linear_on_blocks.gradient(_save)
def _(ctx: Any, dout: Tensor) -> Gradients:
    (_, (blocks,), (scales,)), dinput = saved_layers(ctx), None
    if ctx.needs.input:
        dinput = frozen_linear_backward(dout, blocks, ctx.features, ctx.input_type, scales, ctx.format, ctx.precision)
    return {"input": input_gradient(ctx, dinput), "bias": sum_to(dout, dout.shape[-1:]) if ctx.needs.bias else None}


class _WidenedLinear(ImbrexFunction):
    """Multiplies with stock's kernel. Each pass widens the weight for itself, so that only the blocks are saved."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, blocks: Tensor, bias: Tensor | None, scales: Tensor | None, format: str
    ) -> Tensor:
        ctx.columns, ctx.format = input.shape[-1], format
        ctx.save_for_backward(blocks, scales)
        weight = widened_weight(blocks, ctx.columns, input.dtype, scales, format)
        with compat.without_overrides():  # Our own mode would count the call a second time.
            return F.linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (needs_input, _, needs_bias, *_), (blocks, scales) = ctx.needs_input_grad, ctx.saved_tensors
        dinput = dout @ widened_weight(blocks, ctx.columns, dout.dtype, scales, ctx.format) if needs_input else None
        return dinput, None, dout.reshape(-1, dout.shape[-1]).sum(0) if needs_bias else None, None, None


def frozen_linear(
    input: Tensor,
    blocks: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    precision: str,
    scales: Tensor | None = None,
    format: str = "",
) -> Tensor:
    """Gives a result in `dtype`. It multiplies by the blocks, unless stock has a faster matrix unit for the input."""
    # Decoding skips the question. A compiler asks it first, since a look at the sizes ties its graph to them.
    if is_dynamo_compiling() or not has_few_rows(input):
        narrow = autocast_type(input) or input.dtype
        reason = why_left_to_stock(input.device, "gemm", narrow)
        if reason and precision != "int8" and not is_forced() and not has_few_rows(input):
            record_fallback("linear", reason)
            bias = None if bias is None else bias.to(narrow)
            return _WidenedLinear.apply(input.to(narrow), blocks, bias, scales, format).to(dtype)  # type: ignore[no-any-return]
    return linear_on_blocks(input, blocks, bias, dtype, scales, format, precision)  # type: ignore[no-any-return]


def precision_for_blocks(input: Tensor) -> str:
    """Every form of a quantised layer asks here, fused or not, so that all give the same bits."""
    return precision_for_result(input, autocast_type(input) or input.dtype)


@observed
def linear_in_type(
    input: Tensor, blocks: Tensor, bias: Tensor | None, dtype: torch.dtype, scales: Tensor | None, format: str
) -> Tensor:
    """Computes a layer that has no parameter of ours, for a caller who has asked `why_blocks_are_unread`."""
    if is_dynamo_compiling() and compat.is_tracing_for_imbrex():  # A rule puts `frozen_linear` in its place.
        return linear_on_blocks(input, blocks, bias, dtype, scales, format, "")  # type: ignore[no-any-return]
    return frozen_linear(input, blocks, bias, dtype, precision_for_blocks(input), scales, format)


def why_blocks_are_unread(input: Tensor, *others: Tensor | None) -> str:
    """Returns why no kernel can multiply this input by a quantised weight, or "" if one can."""
    if reason := unsupported_reason(input, *others):
        return reason
    return "" if has_cpu_kernels(input.device) else "no kernel for quantised weights on this target"


def quantized_linear(
    input: Tensor, blocks: Tensor, columns: int, bias: Tensor | None, scales: Tensor | None = None, format: str = ""
) -> Tensor:
    """The result has the input's type, or autocast's."""
    reason = why_blocks_are_unread(input, blocks, bias, scales)
    if reason or input.dim() == 0 or input.shape[-1] != columns:
        record_fallback("linear", reason or "the sizes do not fit")
        return F.linear(input, stock_dequantize(blocks, columns, scales, format).to(input.dtype), bias)
    dtype = autocast_type(input) or input.dtype
    return frozen_linear(input, blocks, bias, dtype, precision_for_result(input, dtype), scales, format)
