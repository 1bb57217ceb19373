"""Stock PyTorch's signatures, on imbrex kernels.

Each function returns its result, or else a string that says why stock has to take the call.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from imbrex._eligibility import obstacle
from imbrex._ops import activation, arithmetic, attention, loss, normalization
from imbrex._ops import dropout as dropping
from imbrex._ops import linear as products

Attempt = Any  # Tensor | str, but operators are untyped


def _unsupported(**options: Any) -> str:
    for name, value in options.items():
        if value is not None:
            return f"no kernel for the option {name}"
    return ""


def _other_operand(input: Tensor, other: Any, options: dict[str, Any]) -> Tensor | str:
    is_number = isinstance(other, int | float)
    if reason := obstacle(input, None if is_number else other) or _unsupported(**options):
        return reason
    if is_number:
        return arithmetic.scalar(other) if abs(other) <= torch.finfo(torch.float32).max else "the number is not finite"
    if other is None or other.dtype != torch.float32:
        return "no kernel for operands of different types"
    return other  # type: ignore[no-any-return]


def add(input: Tensor, other: Any = None, *old_style: Any, alpha: Any = 1, **options: Any) -> Attempt:
    if old_style or type(alpha) not in (int, float):
        return "no kernel for such an alpha"
    other = _other_operand(input, other, options)
    return other if isinstance(other, str) else arithmetic.add(input, other, float(alpha))


def mul(input: Tensor, other: Any = None, **options: Any) -> Attempt:
    other = _other_operand(input, other, options)
    return other if isinstance(other, str) else arithmetic.mul(input, other)


def sum(input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Attempt:
    if options.get("dtype") == torch.float32:
        options = {**options, "dtype": None}
    if reason := obstacle(input) or _unsupported(**options):
        return reason
    dims = [] if dim is None else list(dim) if isinstance(dim, tuple | list) else [dim]
    if not all(type(axis) is int for axis in dims):
        return "no kernel for a dim that is not an int"
    rank = max(input.dim(), 1)
    if not all(-rank <= axis < rank for axis in dims):
        raise IndexError(f"sum: dim must be in [{-rank}, {rank - 1}], but is {dim}")
    if len({axis % rank for axis in dims}) < len(dims):
        raise RuntimeError(f"sum: dim must name each dimension at most once, but is {dim}")
    axes = [axis for axis in range(input.dim()) if not dims or axis in dims or axis - rank in dims]
    return arithmetic.sum_over(input, axes, keepdim)


def matmul(input: Tensor, other: Tensor, **options: Any) -> Attempt:
    if reason := obstacle(input, other, autocasts=True) or _unsupported(**options):
        return reason
    for name, operand in ("input", input), ("other", other):
        if operand.dim() == 0:
            raise RuntimeError(f"matmul: {name} must have 1 or more dimensions, but has shape []")
    if other.dim() == 1:
        return matmul(input, other.unsqueeze(-1)).squeeze(-1)
    if input.dim() == 1:
        return products.matmul(input.unsqueeze(0), other).squeeze(-2)
    if input.dim() > 2 and other.dim() == 2:  # one product, and no gradient of `other` for each of the batch
        return products.matmul(products.as_matrix(input), other).view(*input.shape[:-1], other.shape[-1])
    return products.matmul(input, other)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Attempt:
    if reason := obstacle(input, weight, bias, autocasts=True) or _unsupported(**options):
        return reason
    if weight.dim() == 1 or (bias is not None and (bias.dim() != 1 or bias.shape[0] == 1 != weight.shape[0])):
        return "no kernel for a weight that is a vector, or a bias that broadcasts"
    return products.linear(input, weight, bias)


def _pair(value: Any) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * 2 if len(values) == 1 else values


def patch_embedding(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Attempt:
    """A `conv2d` whose stride equals its kernel, as a linear layer on the patches."""
    if reason := obstacle(input, weight, bias, autocasts=True):
        return reason
    height, width = weight.shape[2:]
    if input.dim() != 4 or input.shape[1] != weight.shape[1] or input.shape[2] < height or input.shape[3] < width:
        return "the input is not a batch of images that fit the kernel"
    patches = input.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
    images = products.linear(arithmetic.contiguous(patches).flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)
    channels_last = any(t.shape[1] > 1 and t.stride(1) < t.stride(3) for t in (input, weight))
    return images if channels_last else arithmetic.contiguous(images)


def is_patch_embedding(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> bool:
    unpadded = padding == "valid" or _pair(padding) == (0, 0)
    return unpadded and groups == 1 and _pair(dilation) == (1, 1) and _pair(stride) == tuple(weight.shape[2:])


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Attempt:
    shape = list(normalized_shape) if isinstance(normalized_shape, tuple | list) else [normalized_shape]
    return obstacle(input, weight, bias) or normalization.layer_norm(input, shape, weight, bias, eps)[0]


def softmax(input: Tensor, dim: Any = None, dtype: Any = None, *, _stacklevel: int = 3, **options: Any) -> Attempt:
    if type(dim) is not int:
        return "no kernel for an implicit dim"
    reason = obstacle(input) or _unsupported(dtype=None if dtype == torch.float32 else dtype, **options)
    return reason or normalization.softmax(input, dim)


def gelu(input: Tensor, approximate: str = "none", **options: Any) -> Attempt:
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', but is {approximate!r}")
    reason = obstacle(input) or _unsupported(**options)
    return reason or activation.activate(input, "gelu" if approximate == "none" else "gelu_tanh")


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Attempt:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p must be between 0 and 1, but is {p}")
    if p == 0 or not training:
        return input
    if reason := obstacle(input):
        return reason
    out = dropping.dropout(input, float(p), dropping.draw_seed())
    return input.copy_(out) if inplace else out


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    **options: Any,
) -> Attempt:
    if reason := obstacle(query, key, value, attn_mask, autocasts=True) or _unsupported(**options):
        return reason
    if enable_gqa and key.shape[-3:-2] != value.shape[-3:-2]:
        return "no kernel for keys and values with different numbers of heads"
    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1]) if query.dim() > 0 and query.shape[-1] > 0 else 1.0
    seed = dropping.draw_seed() if dropout_p > 0 else None
    options_in_order = float(scale), bool(is_causal), bool(enable_gqa), float(dropout_p)
    return attention.attention(query, key, value, attn_mask, seed, *options_in_order)[0]


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Attempt:
    if reason := obstacle(input, target, weight) or _unsupported(size_average=size_average, reduce=reduce):
        return reason
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"cross_entropy: reduction must be 'none', 'mean' or 'sum', but is {reduction!r}")
    if target.is_floating_point() and target.shape == input.shape:
        return "no kernel for targets that are probabilities"
    if (weight is not None and weight.requires_grad) or (input.dim() == 1 and target.shape == (1,)):
        return "no kernel for learned class weights, or for one row with a batch of targets"
    target = target.long() if target.dtype == torch.uint8 else target
    return loss.cross_entropy(input, target, weight, ignore_index, float(label_smoothing), reduction)[0]
