"""Rounds a weight at full width, which is a matrix or a stack of them, to blocks."""

import torch
from torch import Tensor, nn

from imbrex._dispatch.eligibility import FLOATS
from imbrex._ops.quantized_format import to_blocks
from imbrex._quantize.storage import QuantizedStorage
from imbrex._quantize.weight import quantized_parameter
from imbrex._runtime.native import native


def is_finite(weight: Tensor) -> bool:
    return weight.numel() == 0 or bool(torch.stack(weight.detach().aminmax()).isfinite().all())


def why_not_quantizable(weight: Tensor) -> str:
    if type(weight) not in (nn.Parameter, Tensor):
        return f"is a {type(weight).__name__}. Quantise before any other library wraps or shards it"
    if not weight.is_cpu or weight.dtype not in FLOATS:
        return f"is {weight.dtype} on {weight.device}, but must be float32, bfloat16 or float16 on the CPU"
    return "" if is_finite(weight) else "holds an infinity or NaN"


def rounded(weight: Tensor, bits: int, is_transposed: bool) -> QuantizedStorage:
    rows = (weight.mT if is_transposed else weight).detach().cpu()
    blocks = to_blocks(rows, bits) if rows.dim() == 2 else torch.stack([to_blocks(matrix, bits) for matrix in rows])
    return QuantizedStorage(blocks.to(weight.device), rows.shape[-1], weight.dtype, is_transposed)


def page_out(weight: Tensor) -> None:
    """Gives back the pages of a weight that is part of a mapped checkpoint. They would count as our memory."""
    if weight.is_cpu and not weight.untyped_storage().resizable():
        native.page_out(weight.data_ptr(), weight.nbytes)


def rounded_parameter(weight: Tensor, bits: int, is_transposed: bool) -> nn.Parameter:
    return quantized_parameter(*rounded(weight, bits, is_transposed).arguments())
