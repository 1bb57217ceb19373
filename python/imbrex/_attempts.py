"""Stock PyTorch's signatures, on imbrex kernels.

Each function returns its result, or else a string that says why stock has to take the call.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from imbrex._ops import activation, arithmetic, attention, loss, norm
from imbrex._ops import dropout as dropping
from imbrex._ops import embedding as lookup
from imbrex._ops import linear as products
from imbrex._ops import softmax as softening
from imbrex._ops.eligibility import FLOATS, autocast, autocast_type, is_autocast_to_float, mismatch, unsupported_reason
from imbrex._ops.fp8 import fp8_linear
from imbrex._ops.layout import broadcast
from imbrex._runtime.device_guard import is_gpu
from imbrex._runtime.precision import fp8_gradients
from imbrex._runtime.self_test import LARGEST_HEAD, uses_fp8
from imbrex._runtime.target import IS_MODELLED

Attempt = Any  # Tensor | str, but operators are untyped


def _unsupported(**options: Any) -> str:
    for name, value in options.items():
        if value is not None:
            return f"no kernel for the option {name}"
    return ""


def _widened(input: Any) -> Any:
    return input.float() if is_autocast_to_float(input) else input


def _other_operand(input: Tensor, other: Any, options: dict[str, Any]) -> Tensor | str:
    is_number = isinstance(other, int | float)
    if reason := unsupported_reason(input, None if is_number else other) or _unsupported(**options):
        return reason
    if is_number and input.dim() == 0 and input.dtype != torch.float32:
        return "no kernel for a 16-bit scalar and a number"
    if is_number:
        is_finite = abs(other) <= torch.finfo(torch.float32).max
        return arithmetic.scalar(other, input.device) if is_finite else "the number is not finite"
    if other is None or other.dtype not in FLOATS:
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
    if options.get("dtype") == getattr(input, "dtype", None):
        options = {**options, "dtype": None}
    if reason := unsupported_reason(input) or _unsupported(**options):
        return reason
    input = _widened(input)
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
    input, other = autocast(input, other)
    if reason := unsupported_reason(input, other, family="gemm") or mismatch(input, other) or _unsupported(**options):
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


def mm(input: Tensor, mat2: Tensor, *more: Any, **options: Any) -> Attempt:
    return (
        matmul(input, mat2, **options) if input.dim() == mat2.dim() == 2 and not more else "they are not two matrices"
    )


def bmm(input: Tensor, mat2: Tensor, *more: Any, **options: Any) -> Attempt:
    is_batch = input.dim() == mat2.dim() == 3 and input.shape[0] == mat2.shape[0] and not more
    return matmul(input, mat2, **options) if is_batch else "they are not two equal batches"


def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *more: Any, beta: Any = 1, alpha: Any = 1, **options: Any
) -> Attempt:
    if more or beta != 1 or alpha != 1 or not mat1.dim() == mat2.dim() == 2:
        return "no kernel for alpha or beta"
    return linear(mat1, mat2.t(), input, **options)


def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *more: Any, beta: Any = 1, alpha: Any = 1, **options: Any
) -> Attempt:
    if more or beta != 1 or type(alpha) not in (int, float) or input.dim() > 3:
        return "no kernel for beta"
    input, batch1, batch2 = autocast(input, batch1, batch2)
    product = unsupported_reason(input) or mismatch(input, batch1) or bmm(batch1, batch2, **options)
    if isinstance(product, str) or broadcast(product.shape, input.shape) != product.shape:
        return product if isinstance(product, str) else "the input does not broadcast to the product"
    return arithmetic.add(input, product, float(alpha)).contiguous()


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Attempt:
    input, weight, bias = autocast(input, weight, bias)
    if (
        reason := unsupported_reason(input, weight, bias, family="gemm")
        or mismatch(input, weight, bias)
        or _unsupported(**options)
    ):
        return reason
    if weight.dim() == 1 or (bias is not None and (bias.dim() != 1 or bias.shape[0] == 1 != weight.shape[0])):
        return "no kernel for a weight that is a vector, or a bias that broadcasts"
    if uses_fp8(input):
        return fp8_linear(input, weight, bias, fp8_gradients())
    return products.linear(input, weight, bias)


def _sizes(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _pair(value: Any) -> tuple[Any, ...]:
    values = _sizes(value)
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
    input, weight, bias = autocast(input, weight, bias)
    if reason := unsupported_reason(input, weight, bias, family="gemm") or mismatch(input, weight, bias):
        return reason
    height, width = weight.shape[2:]
    if input.dim() != 4 or input.shape[1] != weight.shape[1] or input.shape[2] < height or input.shape[3] < width:
        return "the input is not a batch of images that fit the kernel"
    patches = input.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
    rows = arithmetic.contiguous(patches).flatten(3)
    images = products.patch_linear(rows, weight.flatten(1), bias).permute(0, 3, 1, 2)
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
    input, weight, bias = map(_widened, (input, weight, bias))
    if reason := unsupported_reason(input, weight, bias):
        return reason
    in_float32 = all(parameter is None or parameter.dtype == torch.float32 for parameter in (weight, bias))
    reason = "" if in_float32 else mismatch(input, weight, bias)
    return reason or norm.norm(input, _sizes(normalized_shape), weight, bias, eps, True)[0]


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Attempt:
    if reason := unsupported_reason(input, weight):
        return reason
    if is_autocast_to_float(input):
        return "autocast's rule for it depends on the release of PyTorch"
    if weight is not None and weight.is_floating_point() and weight.dtype != input.dtype:
        return "no kernel for operands of different types"
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return norm.norm(input, _sizes(normalized_shape), weight, None, eps, False)[0]


def softmax(input: Tensor, dim: Any = None, dtype: Any = None, *, _stacklevel: int = 3, **options: Any) -> Attempt:
    if type(dim) is not int:
        return "no kernel for an implicit dim"
    reason = unsupported_reason(input) or _unsupported(
        dtype=None if dtype in (input.dtype, torch.float32) else dtype, **options
    )
    return reason or softening.softmax(
        input, dim, dtype or (torch.float32 if is_autocast_to_float(input) else input.dtype)
    )


def gelu(input: Tensor, approximate: str = "none", **options: Any) -> Attempt:
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', but is {approximate!r}")
    reason = unsupported_reason(input) or _unsupported(**options)
    return reason or activation.activate(input, None, "gelu" if approximate == "none" else "gelu_tanh")


def silu(input: Tensor, inplace: bool = False) -> Attempt:
    return unsupported_reason(input) or ("no kernel in place" if inplace else activation.activate(input, None, "silu"))


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Attempt:
    options = {"max_norm": max_norm, "scale_grad_by_freq": scale_grad_by_freq or None, "sparse": sparse or None}
    if reason := unsupported_reason(weight, input) or _unsupported(**options):
        return reason
    words = weight.shape[0] if weight.dim() > 0 else 0
    if padding_idx is not None and not -words <= padding_idx < words:
        raise IndexError(f"embedding: padding_idx must be in [{-words}, {words}), but is {padding_idx}")
    padding_index = -1 if padding_idx is None else padding_idx + words if padding_idx < 0 else padding_idx
    return lookup.embedding(input.long() if input.dtype == torch.int32 else input, weight, padding_index)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Attempt:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p must be between 0 and 1, but is {p}")
    if p == 0 or not training:
        return input
    if reason := unsupported_reason(input):
        return reason
    out = dropping.dropout(input, float(p), dropping.draw_seed(input.device))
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
    query, key, value, attn_mask = autocast(query, key, value, attn_mask)
    reason = unsupported_reason(query, key, value, attn_mask, family="attention")
    if reason := reason or mismatch(query, key, value) or _unsupported(**options):
        return reason
    if (is_gpu(query.device) or IS_MODELLED) and any(
        size > LARGEST_HEAD for size in (*query.shape[-1:], *value.shape[-1:])
    ):
        return f"no kernel for heads of more than {LARGEST_HEAD} elements on this target"
    if attn_mask is not None and attn_mask.dtype != torch.float32 and (reason := mismatch(query, attn_mask)):
        return reason
    if enable_gqa and key.shape[-3:-2] != value.shape[-3:-2]:
        return "no kernel for keys and values with different numbers of heads"
    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1]) if query.dim() > 0 and query.shape[-1] > 0 else 1.0
    seed = dropping.draw_seed(query.device) if dropout_p > 0 else None
    options_in_order = float(scale), bool(is_causal), bool(enable_gqa), float(dropout_p)
    return attention.attention(query, key, value, attn_mask, seed, *options_in_order)[0]


def _loss_problem(
    name: str,
    in_float32: bool,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> tuple[Any, ...] | str:
    if reason := unsupported_reason(input, target, weight) or _unsupported(size_average=size_average, reduce=reduce):
        return reason
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{name}: reduction must be 'none', 'mean' or 'sum', but is {reduction!r}")
    if target.is_floating_point() and target.dim() == input.dim():
        return "no kernel for targets that are probabilities"
    if (weight is not None and weight.requires_grad) or (input.dim() == 1 and target.shape == (1,)):
        return "no kernel for learned class weights, or for one row with a batch of targets"
    target = target.long() if target.dtype == torch.uint8 else target
    dtype = torch.float32 if in_float32 or autocast_type(input) is not None else input.dtype
    if weight is not None and weight.dtype in FLOATS and weight.dtype != dtype:
        return "no kernel for operands of different types"
    return input, target, weight, ignore_index, float(label_smoothing), reduction, dtype


def cross_entropy(*args: Any, **options: Any) -> Attempt:
    problem = _loss_problem("cross_entropy", False, *args, **options)
    return problem if isinstance(problem, str) else loss.cross_entropy(*problem)[0]


def linear_cross_entropy(layer: Sequence[Any], *args: Any, in_float32: bool = False, **options: Any) -> Attempt:
    """`layer` holds the arguments of `linear`, and the rest are those of `cross_entropy` after its first."""
    layer = autocast(*layer)
    reason = unsupported_reason(*layer, family="gemm") or mismatch(*layer)
    problem = reason or _loss_problem("linear_cross_entropy", in_float32, layer[0], *args, **options)
    return problem if isinstance(problem, str) else loss.linear_cross_entropy(*layer[1:], *problem)[0]
