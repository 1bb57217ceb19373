"""Holds the calls that the rules put into a graph."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.eligibility import autocast
from imbrex._dispatch.routes import ROUTES, call_routed
from imbrex._ops import activation, fused_linear, norm
from imbrex._ops import grouped_mm as grouping
from imbrex._ops import rotary as turning
from imbrex._ops.arithmetic import contiguous
from imbrex._ops.attention import try_decoding_with_sinks
from imbrex._ops.dropout import draw_seed
from imbrex._ops.frozen_layers import DROPPED_PLACES, Layer, flattened, frozen_layers, layers_in
from imbrex._ops.linear import autocast_layer, autocast_parameters, linear
from imbrex._ops.quantized import frozen_linear, precision_for_blocks, widened_weight
from imbrex._ops.quantized_embedding import quantized_embedding
from imbrex._ops.quantized_experts import quantized_grouped_mm
from imbrex._runtime.linear_precision import linear_precision, uses_fp8
from imbrex._runtime.precision import current_precision, without_fp8


def in_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """Returns `x` with its axes in this order in memory, from the outermost."""
    permuted = x.permute(order) if not x.is_contiguous() or list(order) != sorted(order) else x
    return (
        x if permuted.is_contiguous() else permuted.contiguous().permute(sorted(range(x.dim()), key=order.__getitem__))
    )


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Any:
    return ROUTES[F.rms_norm].run(F.rms_norm, (x, x.shape[-1:], weight, eps), {})


def attention(
    query: Tensor,
    key_t: Tensor,
    factor: float,
    divisor: float,
    value: Tensor,
    bias: Tensor | None,
    hidden: Tensor | None,
    p: float,
) -> Any:
    mask = bias if hidden is None else ~hidden
    mask = None if mask is None else torch.atleast_2d(mask)
    # The calls that this replaces save neither the mask nor the result, which is contiguous.
    stock, saves = F.scaled_dot_product_attention, torch.is_grad_enabled()
    mask = mask.clone() if mask is not None and saves else mask
    out = ROUTES[stock].run(stock, (query, key_t.mT, value, mask, p), {"scale": factor / divisor})
    # `restore_layouts` lays the result out if the query is not contiguous.
    is_laid_out_later = query.dim() == out.dim() and not query.is_contiguous()
    return out if is_laid_out_later and not saves else contiguous(out)


def attention_with_sinks(
    query: Tensor, key_t: Tensor, factor: float, divisor: float, value: Tensor, bias: Tensor | None, sinks: Tensor
) -> Any:
    """A sink is one more key, with no value. It alone reads one more element of the query, which holds its score."""
    mask = None if bias is None else torch.atleast_2d(bias)
    if not isinstance(out := try_decoding_with_sinks(query, key_t.mT, value, mask, sinks, factor / divisor), str):
        return out if out.is_contiguous() else contiguous(out)
    scale, key = factor / divisor, F.pad(key_t.mT, (0, 1, 0, 1))
    key[..., -1, -1] = 1
    bias = None if bias is None else F.pad(bias.expand(*bias.shape[:-1], key_t.shape[-1]), (0, 1))
    arguments = torch.cat([query, sinks / scale], -1), key.mT, scale, 1.0, F.pad(value, (0, 0, 0, 1))
    return attention(*arguments, bias, None, 0.0)


def grouped_decoding(
    query: Tensor, key: Tensor, factor: float, divisor: float, value: Tensor, bias: Tensor | None, sinks: Tensor | None
) -> Any:
    """Does the work of either of the two above for one query, on keys and values that its group of heads shares."""
    mask, scale = None if bias is None else torch.atleast_2d(bias), factor / divisor
    if sinks is None:
        stock = F.scaled_dot_product_attention
        out = ROUTES[stock].run(stock, (query, key, value, mask), {"scale": scale, "enable_gqa": True})
    elif isinstance(out := try_decoding_with_sinks(query, key, value, mask, sinks, scale, enable_gqa=True), str):
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        out = attention_with_sinks(query, key.mT, factor, divisor, value, bias, sinks)
    return out if out.is_contiguous() else contiguous(out)


def grouped_mm(x: Tensor, weight: Tensor, ends: Tensor) -> Any:
    return grouping.grouped_mm(x, weight, ends, without_fp8(current_precision()))


def rotary_by_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return rotary(x, torch.cat([cos, cos], -1), torch.cat([sin, sin], -1))


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return turning.rotary(x, cos, sin, False)


def deinterleave(x: Tensor) -> Any:
    return x.unflatten(-1, (-1, 2)).unbind(-1)


def gate(x: Tensor, gain: Tensor, function: str) -> Any:
    return activation.activate(x, gain, function)


def linear_activate(x: Tensor, weight: Tensor, bias: Tensor | None, function: str) -> Any:
    x, weight, bias = autocast_layer(x, weight, bias)
    if uses_fp8(x):  # FP8 has no fused forms.
        return activation.activate(call_routed(F.linear, x, weight, bias), None, function)
    return fused_linear.linear_activate(x, weight, bias, function, linear_precision(x))[1]


def _next_layer(
    value: Tensor, x: Tensor, gain: Tensor | None, function: str, weight: Tensor, bias: Tensor | None
) -> Any:
    weight, bias = autocast_parameters(value, weight, bias)
    if x.requires_grad or (gain is not None and gain.requires_grad):
        return fused_linear.activated_linear(value.detach(), x, gain, function, weight, bias, linear_precision(x))
    return linear(value, weight, bias, linear_precision(x))


def activated_linear(x: Tensor, gain: Tensor | None, function: str, weight: Tensor, bias: Tensor | None) -> Any:
    if uses_fp8(x):
        return call_routed(F.linear, activation.activate(x, gain, function), weight, bias)
    return _next_layer(activation.activate.constant(x, gain, function), x, gain, function, weight, bias)


def mlp(x: Tensor, weight1: Tensor, bias1: Tensor | None, function: str, weight2: Tensor, bias2: Tensor | None) -> Any:
    if uses_fp8(x):
        return call_routed(F.linear, linear_activate(x, weight1, bias1, function), weight2, bias2)
    x, weight1, bias1 = autocast_layer(x, weight1, bias1)
    hidden, value = fused_linear.linear_activate(x, weight1, bias1, function, linear_precision(x))
    return _next_layer(value, hidden, None, function, weight2, bias2)


def projections(x: Tensor, *weights_and_biases: Tensor | None) -> Any:
    (x,) = autocast(x)
    layers = [
        autocast_parameters(x, *layer) for layer in zip(weights_and_biases[::2], weights_and_biases[1::2], strict=True)
    ]
    parameters = [parameter for layer in layers for parameter in layer]
    if uses_fp8(x):
        return [call_routed(F.linear, x, *layer) for layer in layers]
    trained = [any(t is not None and t.requires_grad for t in layer) for layer in layers]
    if x.requires_grad or len(set(trained)) == 1:
        return fused_linear.projections(x, *parameters, *[None] * (6 - len(parameters)), linear_precision(x))
    return [linear(x, *layer, linear_precision(x)) for layer in layers]  # Some results need no gradient.


def _frozen(
    x: Tensor, layers: Sequence[Layer], dtype: torch.dtype, activated: tuple[Any, ...] = (None, None, "")
) -> Sequence[Tensor]:
    """Treats each frozen layer just as it is treated alone, so that an adapter of zeros changes no bit."""
    if layers[0].is_quantized:
        precision = precision_for_blocks(x)
    else:
        (x,) = autocast(x)
        parameters = [autocast_parameters(x, layer.weight, layer.bias) for layer in layers]
        layers = [layer._replace(weight=w, bias=b) for layer, (w, b) in zip(layers, parameters, strict=True)]
        precision = linear_precision(x, has_fp8=False)
    if x.requires_grad or len({layer.requires_grad for layer in layers}) == 1:
        return frozen_layers(x, *activated, dtype, *flattened(layers), precision)[: len(layers)]  # type: ignore[no-any-return]
    # Some results need no gradient.
    return [frozen_layers(x, *activated, dtype, *flattened([layer]), precision)[0] for layer in layers]


def lora(
    x: Tensor,
    dropped: Tensor | None,
    down: Tensor,
    up: Tensor,
    scale: float,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    block_scales: Tensor | None = None,
    format: str = "",
) -> Any:
    return _frozen(x, [Layer(weight, bias, down, up, scale, dropped, block_scales, format)], dtype)[0]


def frozen_projections(x: Tensor, dtype: torch.dtype, *fields: Any) -> Any:
    return _frozen(x, layers_in(fields), dtype)


def activated_frozen(x: Tensor, gain: Tensor | None, function: str, dtype: torch.dtype, *fields: Any) -> Any:
    value = activation.activate.constant(x, gain, function)
    if x.requires_grad or (gain is not None and gain.requires_grad):
        return _frozen(value.detach(), layers_in(fields), dtype, activated=(x, gain, function))[0]
    return _frozen(value, layers_in(fields), dtype)[0]


def quantized_linear(
    x: Tensor, blocks: Tensor, bias: Tensor | None, dtype: torch.dtype, scales: Tensor | None, format: str
) -> Any:
    return frozen_linear(x, blocks, bias, dtype, precision_for_blocks(x), scales, format)


def quantized_experts(x: Tensor, blocks: Tensor, columns: int, ends: Tensor, scales: Tensor | None, format: str) -> Any:
    return quantized_grouped_mm(x, blocks, columns, ends, scales, format)


def quantized_rows(
    indices: Tensor, blocks: Tensor, columns: int, dtype: torch.dtype, scales: Tensor | None, format: str
) -> Any:
    return quantized_embedding(indices, blocks, columns, dtype, scales, format)


def chosen_experts(
    index: Any,
    is_transposed: bool,
    blocks: Tensor,
    columns: int,
    dtype: torch.dtype,
    scales: Tensor | None,
    format: str,
) -> Any:
    chosen = widened_weight(blocks[index], columns, dtype, None if scales is None else scales[index], format)
    return chosen.mT if is_transposed else chosen


def add_norm(
    x: Tensor,
    p: float,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    centred: bool,
    skipped_rows: Tensor | None = None,
) -> Any:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    dropping = (p, draw_seed(x.device), skipped_rows) if p > 0 else (0.0, None, None)
    return norm.add_norm(x, x.shape[-1:], weight, bias, eps, centred, residual, *dropping)


# This gives the family of kernels of each call that is not a "vector" one.
FAMILIES: dict[Any, str] = {
    **dict.fromkeys((linear_activate, activated_linear, mlp, projections), "gemm"),
    **dict.fromkeys((lora, frozen_projections, activated_frozen), "gemm"),
    **dict.fromkeys((attention, attention_with_sinks, grouped_decoding), "attention"),
}

# These calls compute each token's row from that row alone. Each has the places of its arguments that have such rows.
ROW_ARGUMENTS: dict[Any, list[int]] = {
    **{function: [0] for function in (rms_norm, linear_activate, mlp, projections, quantized_linear)},
    **{function: [0, 1] for function in (gate, activated_linear, lora, activated_frozen)},
    frozen_projections: [0, *(2 + place for place in DROPPED_PLACES)],
    add_norm: [0, 2],
}
