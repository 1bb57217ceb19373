"""Provides operators with the signatures of `torch.nn.functional` and `torch`.

A call runs the imbrex kernel at any size. What has no kernel, such as float64, goes to stock PyTorch, and
`imbrex.profile` counts it as a fallback.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex._flex_attention.attention import flex_attention_on_cpu
from imbrex._ops import convolution, delta_rule
from imbrex._ops.activation import try_gelu, try_silu
from imbrex._ops.arithmetic import try_add, try_mul, try_sum
from imbrex._ops.attention import try_attention
from imbrex._ops.dropout import try_dropout
from imbrex._ops.embedding import try_embedding
from imbrex._ops.linear import try_linear
from imbrex._ops.loss import try_cross_entropy, try_linear_cross_entropy
from imbrex._ops.matmul import try_matmul
from imbrex._ops.norm import try_layer_norm, try_rms_norm
from imbrex._ops.softmax import try_softmax
from imbrex._runtime.counters import record_fallback
from imbrex._runtime.modes import observed

__all__ = [
    "add",
    "causal_conv1d",
    "cross_entropy",
    "dropout",
    "embedding",
    "flex_attention",
    "gated_delta_rule",
    "gelu",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "mul",
    "rms_norm",
    "scaled_dot_product_attention",
    "silu",
    "softmax",
    "sum",
]


def _call(
    name: str, try_kernel: Callable[..., Tensor | str], stock: Callable[..., Tensor], *args: Any, **options: Any
) -> Tensor:
    result = try_kernel(*args, **options)
    if not isinstance(result, str):
        return result
    record_fallback(name, result)
    return stock(*args, **options)


@observed
def add(input: Tensor, other: Tensor | float, *, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    """Returns `input + alpha * other`, with broadcasting."""
    return _call("add", try_add, torch.add, input, other, alpha=alpha, out=out)


@observed
def mul(input: Tensor, other: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """Returns `input * other`, with broadcasting."""
    return _call("mul", try_mul, torch.mul, input, other, out=out)


@observed
def sum(
    input: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """Sums over `dim`, or over everything."""
    return _call("sum", try_sum, torch.sum, input, dim, keepdim, dtype=dtype)


@observed
def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Multiplies matrices of any strides, with batches that broadcast."""
    return _call("matmul", try_matmul, torch.matmul, input, other, out=out)


@observed
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `input @ weight.T + bias`."""
    return _call("linear", try_linear, F.linear, input, weight, bias)


@observed
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises the last dimensions to a mean of 0 and a variance of 1, then scales and shifts them."""
    return _call("layer_norm", try_layer_norm, F.layer_norm, input, normalized_shape, weight, bias, eps)


@observed
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Scales the last dimensions to a root mean square of 1, and then by `weight`."""
    return _call("rms_norm", try_rms_norm, F.rms_norm, input, normalized_shape, weight, eps)


@observed
def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """Returns `exp(input)`, scaled to sum to 1 along `dim`."""
    return _call("softmax", try_softmax, F.softmax, input, dim, _stacklevel=_stacklevel, dtype=dtype)


@observed
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Applies the Gaussian error linear unit, exactly or with `approximate="tanh"`."""
    return _call("gelu", try_gelu, F.gelu, input, approximate=approximate)


@observed
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """Returns `input * sigmoid(input)`."""
    return _call("silu", try_silu, F.silu, input, inplace)


@observed
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Returns the rows of `weight` that `input` names."""
    return _call(
        "embedding",
        try_embedding,
        F.embedding,
        input,
        weight,
        padding_idx,
        max_norm,
        norm_type,
        scale_grad_by_freq,
        sparse,
    )


@observed
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes each element with probability `p`. It follows `torch.manual_seed`, but draws other masks than stock."""
    return _call("dropout", try_dropout, F.dropout, input, p, training, inplace)


@observed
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
) -> Tensor:
    """Computes attention without ever storing the scores. A query whose keys are all masked gives zeros."""
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    return _call(
        "scaled_dot_product_attention",
        try_attention,
        F.scaled_dot_product_attention,
        *arguments,
        scale=scale,
        enable_gqa=enable_gqa,
    )


@observed
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Computes attention with scores that pass through `score_mod(score, batch, head, query, key)`.

    Unlike stock's, it has a backward pass on CPUs.
    """
    from torch.nn.attention import flex_attention as stock  # This may import Dynamo, which takes seconds.

    arguments = query, key, value, score_mod, block_mask, scale, enable_gqa
    if not query.is_cpu:
        record_fallback("flex_attention", f"no kernel for the device {query.device.type}")
        return stock.flex_attention(*arguments, return_lse, kernel_options, return_aux=return_aux)
    if return_lse and return_aux is not None:
        raise ValueError("flex_attention: give either return_lse or return_aux")
    out, lse, maximum = flex_attention_on_cpu(*arguments)
    if return_aux is not None:
        return out, stock.AuxOutput(lse if return_aux.lse else None, maximum.clone() if return_aux.max_scores else None)
    return (out, lse) if return_lse else out


@observed
def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **ignored: Any,
) -> tuple[Tensor, Tensor | None]:
    """Runs the gated delta rule, and returns the outputs and, if it is asked for, the final state.

    At each token the state S changes by `S *= exp(g)` and then `S += outer(key, beta * (value - key @ S))`, and the
    output is `scale * query @ S`.

    The first three are [batch, length, heads, size], `g` and `beta` are [batch, length, value heads], and a state is
    [batch, value heads, key size, value size]. The names are those that models call it with.
    """
    if cu_seqlens is not None:
        raise ValueError("gated_delta_rule: cu_seqlens is not supported. Give each sequence a row of the batch")
    problem = query, key, value, g, beta, initial_state
    out, state = delta_rule.gated_delta_rule(*problem, scale=scale, normalises=use_qk_l2norm_in_kernel)
    return out, state if output_final_state else None


@observed
def causal_conv1d(input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """Convolves each channel of [batch, channels, length] with its own past. `weight` is [channels, taps]."""
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"causal_conv1d: activation must be None or 'silu', but is {activation!r}")
    if input.dim() != 3 or weight.dim() != 2 or len(weight) != input.shape[1] or weight.shape[1] == 0:
        raise ValueError(
            "causal_conv1d: input must be [batch, channels, length] and weight [channels, taps], but they are"
            f" {list(input.shape)} and {list(weight.shape)}"
        )

    def stock(input: Tensor, weight: Tensor, bias: Tensor | None, padding: int, length: int) -> Tensor:
        return F.conv1d(F.pad(input, (padding, 0)), weight.unsqueeze(1), bias, groups=len(weight))

    arguments = input, weight, bias, weight.shape[1] - 1, input.shape[2]
    out = _call(convolution.NAME, convolution.try_short_conv, stock, *arguments)
    return silu(out) if activation else out


@observed
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Returns the cross-entropy between logits and class indices."""
    arguments = input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
    return _call("cross_entropy", try_cross_entropy, F.cross_entropy, *arguments)


@observed
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Returns `cross_entropy(linear(x, weight, bias), target, class_weight, **options)` without holding the logits.

    `x` is [..., features] and `target` is [...]. Rows whose target is ignored cost nothing.
    """

    def stock(layer: tuple[Any, ...], target: Tensor, *args: Any, **options: Any) -> Tensor:
        logits = F.linear(*layer)
        if logits.dim() > 2:  # Stock wants the classes second.
            logits, target = logits.movedim(-1, 1), target.movedim(-1, 1) if target.is_floating_point() else target
        return F.cross_entropy(logits, target, *args, **options)

    return _call(
        "linear_cross_entropy", try_linear_cross_entropy, stock, (x, weight, bias), target, class_weight, **options
    )
