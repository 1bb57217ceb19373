"""Looks rows up in a table that is stored as quantised blocks, and widens only those."""

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import FLOATS, MAX_DIMENSIONS, ORDINARY_TYPES
from imbrex._dispatch.operator import operator
from imbrex._dispatch.run import Run
from imbrex._ops.quantized import FORMAT
from imbrex._ops.quantized_format import stock_dequantize
from imbrex._runtime.counters import record_fallback
from imbrex._runtime.native import IS_OFF
from imbrex._runtime.target import has_cpu_kernels


@operator(
    f"quantized_embedding(Tensor input, Tensor blocks, SymInt columns, ScalarType dtype, {FORMAT}) -> Tensor",
    "embedding",
)
def _on_table(
    run: Run, input: Tensor, blocks: Tensor, columns: int, dtype: torch.dtype, scales: Tensor | None, format: str
) -> Tensor:
    out = run.empty((*input.shape, columns), dtype=dtype)
    run("quantized_embedding", indices=input, blocks=blocks, block_scales=scales, format=format, out=out)
    return out


def quantized_embedding(
    input: Tensor, blocks: Tensor, columns: int, dtype: torch.dtype, scales: Tensor | None = None, format: str = ""
) -> Tensor:
    """Does what `F.embedding` does. The table is in imbrex's own format or in MXFP4."""
    is_usual = type(input) in ORDINARY_TYPES and input.is_cpu and input.dim() < MAX_DIMENSIONS
    if is_usual and has_cpu_kernels(blocks.device) and dtype in FLOATS and not (IS_OFF or compat.is_transforming()):
        input = input.long() if input.dtype == torch.int32 else input
        return _on_table(input, blocks, columns, dtype, scales, format)  # type: ignore[no-any-return]
    record_fallback("embedding", "no kernel for a quantised table on this target, in this type or under a transform")
    chosen = F.embedding(input, blocks.flatten(1)).unflatten(-1, blocks.shape[1:])
    return stock_dequantize(chosen, columns, None if scales is None else F.embedding(input, scales), format).to(dtype)
