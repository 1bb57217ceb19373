"""Applies a linear layer to each group of rows, where the experts' weights are a stack of quantised blocks."""

from typing import Any

import torch
from torch import Tensor

from imbrex._dispatch.operator import PRECISION, Gradients, operator
from imbrex._dispatch.run import Run
from imbrex._ops.grouped_mm import NAME, groups_of
from imbrex._ops.matmul import product_flops
from imbrex._ops.quantized import FORMAT, why_blocks_are_unread
from imbrex._ops.quantized_format import stock_dequantize
from imbrex._runtime.counters import record_fallback
from imbrex._runtime.linear_precision import precision_for_result

_STACK = f"Tensor blocks, SymInt columns, Tensor offsets, {FORMAT}"  # The blocks are [groups, outputs, blocks, bytes].


def _stock_products(
    rows: Tensor, blocks: Tensor, columns: int, offsets: Tensor, scales: Tensor | None, format: str, is_forward: bool
) -> Tensor:
    """Widens one expert at a time, and only those that have rows."""
    results = []
    for group, own in groups_of(offsets):
        if own.start < own.stop:
            weight = stock_dequantize(blocks[group], columns, None if scales is None else scales[group], format)
            results.append((rows[own] @ (weight.T if is_forward else weight).to(rows.dtype)).to(rows.dtype))
    # The rows after the last group give zeros. As a product, those stay in autograd's graph.
    rest = rows[sum(map(len, results)) :, :0]
    return torch.cat([*results, (rest @ rest.new_empty(0, blocks.shape[1] if is_forward else columns)).to(rows.dtype)])


@operator(f"quantized_grouped_mm(Tensor input, {_STACK}, {PRECISION}) -> Tensor", NAME, flops=product_flops)
def _on_stack(
    run: Run, input: Tensor, blocks: Tensor, columns: int, offsets: Tensor, scales: Tensor | None, format: str
) -> Tensor:
    out = run.empty((input.shape[0], blocks.shape[1]))
    run(
        "quantized_grouped_mm", input=input, blocks=blocks, block_scales=scales, format=format, offsets=offsets, out=out
    )
    return out


def _stock_backward(dout: Tensor, *stack: Any) -> Tensor:
    return _stock_products(dout, *stack, is_forward=False)  # type: ignore[misc]


@operator(
    f"quantized_grouped_mm_backward(Tensor dout, {_STACK}, {PRECISION}) -> Tensor",
    NAME,
    flops=lambda outputs, dout: product_flops(outputs, dout),
    stock=_stock_backward,
)
def quantized_grouped_mm_backward(
    run: Run, dout: Tensor, blocks: Tensor, columns: int, offsets: Tensor, scales: Tensor | None, format: str
) -> Tensor:
    dinput = run.empty((dout.shape[0], columns))
    stack = {"blocks": blocks, "block_scales": scales, "format": format}
    run("quantized_grouped_mm_backward", dout=dout, **stack, offsets=offsets, dinput=dinput)
    return dinput


def _save(ctx: Any, blocks: Tensor, columns: int, offsets: Tensor, scales: Tensor | None, format: str) -> None:
    ctx.columns, ctx.format = columns, format
    ctx.save_for_backward(blocks, offsets, scales)


@_on_stack.gradient(_save)
def _(ctx: Any, dout: Tensor) -> Gradients:
    blocks, offsets, scales = ctx.saved_tensors
    return {
        "input": quantized_grouped_mm_backward(dout, blocks, ctx.columns, offsets, scales, ctx.format, ctx.precision)
    }


def quantized_grouped_mm(
    input: Tensor, blocks: Tensor, columns: int, offsets: Tensor, scales: Tensor | None = None, format: str = ""
) -> Tensor:
    """Does what `grouped_mm` does with the stack's transpose, but reads only the experts that have rows."""
    if input.dim() != 2 or input.shape[1] != columns or offsets.shape != blocks.shape[:1]:
        raise RuntimeError(
            f"grouped_mm: these experts need an input of [rows, {columns}] and offs of [{blocks.shape[0]}],"
            f" but got {list(input.shape)} and {list(offsets.shape)}"
        )
    if reason := why_blocks_are_unread(input, blocks, offsets, scales):
        record_fallback(NAME, reason)
        return _stock_products(input, blocks, columns, offsets, scales, format, is_forward=True)
    offsets = offsets.int() if offsets.dtype == torch.int64 else offsets
    return _on_stack(input, blocks, columns, offsets, scales, format, precision_for_result(input, input.dtype))  # type: ignore[no-any-return]
