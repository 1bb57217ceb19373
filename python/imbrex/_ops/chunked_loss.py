"""The output layer and its cross-entropy in stock's own calls, for a CPU on which stock has a matrix unit.

The classes are taken a chunk at a time, each under a checkpoint, so the logits are never all held. Chunks of rows would
each read the whole weight, and would add up its gradient in 16 bits.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

MOST_LOGITS, FEWEST_CLASSES = 1 << 22, 256  # These bound a chunk.


def biased_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Does what `linear` does, but a bias of another type is added afterwards, and is not rounded."""
    if bias is None or bias.dtype == weight.dtype:
        return F.linear(input, weight, bias)
    return F.linear(input, weight) + bias


def _sums_over_chunk(
    input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, smoothing: Tensor | None, soft_cap: float
) -> Tensor:
    """Returns three numbers for each row: the logsumexp, the target's logit, and the logits weighted by `smoothing`.

    `target` counts from the chunk's first class. Its logit is zero if it lies in another chunk.
    """
    logits = biased_linear(input.to(weight.dtype), weight, bias).float()
    if soft_cap:
        logits = soft_cap * (logits / soft_cap).tanh()
    is_here = (target >= 0) & (target < len(weight))
    of_target = logits.gather(1, target.where(is_here, 0)[:, None])[:, 0].where(is_here, 0)
    weighted = torch.zeros_like(of_target) if smoothing is None else (logits * smoothing).sum(1)
    if bias is not None:  # It may rule out the whole chunk with minus infinity, which would make the gradient NaN.
        logits = logits.clamp(min=torch.finfo(logits.dtype).min)
    return torch.stack([logits.logsumexp(1), of_target, weighted])


def chunked_linear_cross_entropy(
    layer_weight: Tensor,
    layer_bias: Tensor | None,
    input: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    dtype: torch.dtype,
    soft_cap: float,
) -> Tensor:
    """Computes what the operator `linear_cross_entropy` does. Rows whose target is ignored cost nothing."""
    classes, is_counted = len(layer_weight), target != ignore_index
    rows, targets = input[is_counted].float(), target[is_counted]  # In float32, the chunks' gradients add up exactly.
    weights = rows.new_ones(classes) if class_weight is None else class_weight.float()
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"linear_cross_entropy: label_smoothing must be between 0 and 1, but is {label_smoothing}")
    if weights.shape != (classes,):
        raise RuntimeError(f"linear_cross_entropy: weight must have shape [{classes}], but has {list(weights.shape)}")
    if len(wrong := targets[(targets < 0) | (targets >= classes)]):
        raise IndexError(f"linear_cross_entropy: target {int(wrong[0])} is out of bounds for {classes} classes")

    size = max(FEWEST_CLASSES, MOST_LOGITS // max(1, len(rows)) // FEWEST_CLASSES * FEWEST_CLASSES)
    chunks = []
    for first, weight in zip(range(0, classes, size), layer_weight.split(size), strict=True):
        bias = None if layer_bias is None else layer_bias[first : first + size]
        smoothing = weights[first : first + size] if label_smoothing else None
        arguments = rows, weight, bias, targets - first, smoothing, soft_cap
        chunks.append(checkpoint(_sums_over_chunk, *arguments, use_reentrant=False, preserve_rng_state=False))
    logsumexps, of_target, weighted = torch.stack(chunks, dim=2)

    logsumexp = logsumexps.logsumexp(1)
    losses: Tensor = (1 - label_smoothing) * weights[targets] * (logsumexp - of_target.sum(1))
    if label_smoothing:
        losses = losses + label_smoothing / classes * (logsumexp * weights.sum() - weighted.sum(1))
    if reduction == "none":
        return losses.new_zeros(target.shape).masked_scatter(is_counted, losses).to(dtype)
    return (losses.sum() / (weights[targets].sum() if reduction == "mean" else 1)).to(dtype)
