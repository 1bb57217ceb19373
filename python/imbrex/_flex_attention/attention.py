"""Runs PyTorch's `flex_attention` on the attention kernel, with a backward pass."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import autocast
from imbrex._dispatch.operator import Gradients, operator
from imbrex._dispatch.run import Run
from imbrex._flex_attention.block_mask import dense_mask, modified_scores
from imbrex._flex_attention.score_mod import NoModifierError, TracedScoreMod
from imbrex._jit.modifier import MODIFIER, backward_of, problem_and_modifier
from imbrex._ops.attention import PROBLEM, attend, masked_softmax, save, scale_of, unsupported_attention
from imbrex._runtime.counters import record_fallback

NAME = "flex_attention"
ScoreMod = Callable[..., Tensor]


@operator(f"flex_attention({PROBLEM}, {MODIFIER}) -> (Tensor, Tensor, Tensor)", NAME, can_be_planned=False)
def _forward(run: Run, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the result, each query's log-sum-exp, and the softmax's statistics."""
    out, statistics = attend(run, *problem_and_modifier(run, arguments))
    maximum, total = statistics.unbind(-2)
    return out, maximum + total.log(), statistics


_backward = backward_of("flex_attention", NAME)


@_forward.gradient(save, outputs=2)
def _(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Gradients:
    out, statistics, query, key, value, mask, seed, places = ctx.saved_tensors
    dout, size = torch.zeros_like(out) if dout is None else dout, value.shape[-1]
    if dlse is not None:
        # A score's gradient is its weight times (dout . value - dout . out + dlse). One more column adds that term.
        dout = torch.cat([dout, dlse[..., None].to(dout.dtype)], -1)
        out, value = F.pad(out, (0, 1)), F.pad(value, (0, 1), value=1)
    dquery, dkey, dvalue, dmask = _backward(
        dout, out, statistics, ctx.needs.mask, query, key, value, mask, seed, places, **ctx.options
    )
    return {"query": dquery, "key": dkey, "value": dvalue[..., :size], "mask": dmask}


def _written_out(
    query: Tensor, key: Tensor, value: Tensor, score_mod: ScoreMod | None, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes attention with all the scores in memory. Stock's function has no backward pass on a CPU."""
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (t.repeat_interleave(query.shape[1] // max(1, t.shape[1]), 1) for t in (key, value))
    with torch.autocast("cpu", enabled=False):
        scores = query.to(wide) @ key.to(wide).mT * scale
        if score_mod is not None and scores.numel() > 0:
            scores = modified_scores(score_mod, scores, scores.shape).to(wide)
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf)
        maximum = F.pad(scores.detach(), (0, 1), value=-math.inf).amax(-1)
        weights, log_sum_exp = masked_softmax(scores)
        out = weights @ value.to(wide)
    return out.to(query.dtype), log_sum_exp, maximum


def _mask_and_modifier(score_mod: ScoreMod | None, mask: Tensor | None, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Returns the kernel's mask and modifier. A `score_mod` that has no modifier may still be a bias."""
    if score_mod is None or (traced := TracedScoreMod(score_mod)).is_identity():
        return mask, "", "", []
    try:
        modifier, members = traced.modifier(shape[1])
    except NoModifierError:
        if not traced.only_adds_bias():
            raise
        bias = modified_scores(score_mod, None, shape).float()
        return bias if mask is None else bias.where(mask, -math.inf), "", "", []
    return mask, *modifier.as_arguments(members)


def _check(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    shapes = f"query, key and value have shapes {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
    if not query.dim() == key.dim() == value.dim() == 4:
        raise ValueError(f"flex_attention: tensors must be [batch, heads, length, size], but {shapes}")
    if not query.dtype == key.dtype == value.dtype:
        raise ValueError(f"flex_attention: types must be equal, but are {query.dtype}, {key.dtype} and {value.dtype}")
    if query.shape[1] != key.shape[1] and not (enable_gqa and key.shape[1] and query.shape[1] % key.shape[1] == 0):
        raise ValueError(f"flex_attention: heads must be equal in number, or grouped with enable_gqa, but {shapes}")
    if key.shape[:3] != value.shape[:3] or key.shape[3] != query.shape[3] or key.shape[0] not in (1, query.shape[0]):
        raise ValueError(f"flex_attention: sizes do not fit: {shapes}")


@compat.outside_dynamo
def flex_attention_on_cpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the result, and each query's log-sum-exp and largest score."""
    query, key, value = autocast(query, key, value)
    _check(query, key, value, enable_gqa)
    shape = (*query.shape[:3], key.shape[2])
    scale = scale_of(query, scale)
    mask = None if block_mask is None or 0 in shape else dense_mask(block_mask, shape)
    if not (reason := "there are no scores" if 0 in shape else unsupported_attention(query, key, value, mask)):
        try:
            bias, *modifier = _mask_and_modifier(score_mod, mask, shape)
        except NoModifierError as error:
            reason = str(error)
        else:
            out, lse, statistics = _forward(
                query, key, value, bias, None, None, scale, False, enable_gqa, 0.0, *modifier
            )
            return out, lse, statistics[..., 0, :]
    record_fallback(NAME, reason)
    return _written_out(query, key, value, score_mod, mask, scale)
