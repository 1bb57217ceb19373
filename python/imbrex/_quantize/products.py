"""Takes the calls that can read a quantised weight's blocks as they are: products and the look-up of rows.

Each function has stock's signature, but gets `Matrices` in place of the weight. It returns NotImplemented for a call
that it cannot take, and that call then gets a widened copy.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import autocast
from imbrex._ops.quantized import quantized_linear
from imbrex._ops.quantized_embedding import quantized_embedding
from imbrex._ops.quantized_experts import quantized_grouped_mm
from imbrex._quantize.storage import QuantizedStorage


class Matrices(NamedTuple):
    """Describes a view of a weight that is a matrix of whole blocks, or a stack of such matrices."""

    stored: QuantizedStorage  # It has just the view's blocks.
    is_transposed: bool  # The view's last two axes are [inputs, outputs].

    def matches(self, rank: int, is_transposed: bool) -> bool:
        return self.stored.blocks.dim() == rank + 1 and self.is_transposed == is_transposed


def _are(weight: Any, rank: int, is_transposed: bool, *others: Any) -> bool:
    """Says whether `weight` has this layout, and is the only quantised operand."""
    return type(weight) is Matrices and weight.matches(rank, is_transposed) and Matrices not in map(type, others)


def _times(input: Any, weight: Any, bias: Any, is_transposed: bool) -> Any:
    if not _are(weight, 2, is_transposed, input, bias):
        return NotImplemented
    stored = weight.stored
    if bias is not None and bias.shape != stored.blocks.shape[:1]:
        return NotImplemented
    return quantized_linear(input, stored.blocks, stored.columns, bias, stored.scales, stored.format)


def _linear(input: Any, weight: Any = None, bias: Any = None, **options: Any) -> Any:
    return NotImplemented if options else _times(input, weight, bias, is_transposed=False)


def _matmul(input: Any, other: Any = None, **options: Any) -> Any:
    if options:
        return NotImplemented
    product = _times(input, other, None, is_transposed=True)
    return _bmm(input, other) if product is NotImplemented else product


def _addmm(input: Any, mat1: Any = None, mat2: Any = None, *more: Any, **options: Any) -> Any:
    is_plain = not more and not options and isinstance(mat1, Tensor) and mat1.dim() == 2
    return _times(mat1, mat2, input, is_transposed=True) if is_plain else NotImplemented


def _grouped_mm(input: Any, mat2: Any = None, offs: Any = None, *more: Any, **options: Any) -> Any:
    if not _are(mat2, 3, True, input) or offs is None or any(each is not None for each in (*more, *options.values())):
        return NotImplemented
    stored = mat2.stored
    if input.dim() != 2 or input.shape[1] != stored.columns or offs.shape != stored.blocks.shape[:1]:
        return NotImplemented
    return quantized_grouped_mm(input, stored.blocks, stored.columns, offs, stored.scales, stored.format)


def _bmm(input: Any, mat2: Any = None, *more: Any, **options: Any) -> Any:
    """A batch is a grouped product whose groups all have as many rows."""
    if more or options or not isinstance(mat2 if type(input) is Matrices else input, Tensor):
        return NotImplemented
    if _are(input, 3, False, mat2) and mat2.dim() == 3:
        product = _bmm(mat2.mT, input._replace(is_transposed=True))
        return product if product is NotImplemented else product.mT.contiguous()
    if not _are(mat2, 3, True, input) or input.dim() != 3 or len(input) != len(mat2.stored.blocks):
        return NotImplemented
    (input,), (groups, rows, _) = autocast(input), input.shape
    offsets = torch.arange(1, groups + 1, dtype=torch.int32, device=input.device) * rows
    product = _grouped_mm(input.flatten(0, 1), mat2, offsets) if groups else NotImplemented
    return product if product is NotImplemented else product.unflatten(0, (groups, rows))


def _embedding(input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, **_: Any) -> Any:
    """The options that are left out here shape only the table's gradient. `max_norm` writes to the table."""
    if not _are(weight, 2, False, input) or max_norm is not None or input.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    stored, words = weight.stored, len(weight.stored.blocks)
    if stored.scales is not None or not (padding_idx is None or -words <= padding_idx < words):
        return NotImplemented
    return quantized_embedding(input, stored.blocks, stored.columns, stored.dtype)


ON_BLOCKS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    compat.grouped_mm: _grouped_mm,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.addmm, Tensor.addmm), _addmm),
    **dict.fromkeys((torch.bmm, Tensor.bmm), _bmm),
}
