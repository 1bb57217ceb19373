"""Takes over attention, and never stores the scores."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.eligibility import (
    autocast,
    mismatch,
    unsupported_option,
    unsupported_reason,
)
from imbrex._dispatch.operator import PRECISION, Gradients, Operator, operator, stock_gradients
from imbrex._dispatch.routes import Result, is_recorded, route
from imbrex._dispatch.run import Run
from imbrex._dispatch.strides import broadcast, strides_like, without_repeats
from imbrex._ops.arithmetic import contiguous
from imbrex._ops.dropout import draw_seed
from imbrex._runtime.gpu.traits import largest_head
from imbrex._runtime.precision import current_precision, without_fp8
from imbrex._runtime.target import has_cpu_kernels

NAME = "scaled_dot_product_attention"
PROBLEM = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, Tensor? places,"
    " float scale, bool causal, bool grouped, float dropout"
)


def backward_schema(name: str, problem: str) -> str:
    return (
        f"{name}_backward(Tensor dout, Tensor out, Tensor statistics, bool mask_wanted, {problem})"
        " -> (Tensor, Tensor, Tensor, Tensor?)"
    )


def scale_of(query: Tensor, scale: float | None) -> float:
    if scale is not None:
        return float(scale)
    return 1 / math.sqrt(query.shape[-1]) if query.dim() > 0 and query.shape[-1] > 0 else 1.0


class Problem(NamedTuple):
    """Holds the arguments that PROBLEM declares."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    seed: Tensor | None
    places: Tensor | None  # If the tokens are packed, it has the row of each in the padded batch, or -1.
    scale: float
    causal: bool
    grouped: bool
    dropout: float

    def heads(self) -> tuple[int, ...]:
        heads = tuple(self.query.shape[:-2])
        for other in self.key, self.value:
            heads = broadcast(heads, (*other.shape[:-3], 1) if self.grouped else other.shape[:-2])
        return heads

    def flops(self) -> int:
        queries, keys = self.query.shape[-2], self.key.shape[-2]
        if self.places is not None:  # The lengths are data, so this takes them to be equal.
            keys //= max(1, self.places.shape[0])
        seen = min(queries, keys)
        pairs = seen * (seen + 1) // 2 + (queries - seen) * keys if self.causal else queries * keys
        return 2 * math.prod(self.heads()) * pairs * (self.query.shape[-1] + self.value.shape[-1])

    def is_recorded(self) -> bool:
        return is_recorded((self.query, self.key, self.value, self.mask), {})

    def for_native(self) -> dict[str, Any]:
        query, key, value, mask, seed, places, scale, causal, grouped, dropout = self
        tensors = {"query": query, "key": key, "value": value, "mask": mask, "seed": seed, "places": places}
        return tensors | {"scale": scale, "causal": causal, "grouped": grouped, "p": dropout}


def _precision(query: Tensor) -> str:
    """Returns attention's precision. Stock rounds the weights of bfloat16 operands, which "high" allows a CPU too."""
    if not has_cpu_kernels(query.device):
        return "highest"
    return without_fp8(current_precision()) or ("high" if query.dtype is torch.bfloat16 else "highest")


def _flops(**arguments: Any) -> int:
    return Problem(*map(arguments.__getitem__, Problem._fields)).flops()


def attend(run: Run, problem: Problem, modifier: Any = None) -> tuple[Tensor, Tensor]:
    """Returns the result and the softmax's statistics. `modifier` is a user's kernel for the scores.

    The result has the query's layout, which makes joining the heads free.
    """
    heads, queries = problem.heads(), problem.query.shape[-2:-1]
    shape = (*heads, *queries, *problem.value.shape[-1:])
    strides = strides_like(shape, problem.query, dense_rows=True) if len(shape) == problem.query.dim() else None
    out, statistics = run.empty(shape, strides), run.empty((*heads, 2, *queries), dtype=torch.float32)
    run("attention", **problem.for_native(), modifier=modifier, out=out, statistics=statistics)
    return out, statistics


@operator(f"attention({PROBLEM}, {PRECISION}) -> (Tensor, Tensor)", NAME, flops=_flops)
def attention(run: Run, *problem: Any) -> tuple[Tensor, Tensor]:
    return attend(run, Problem(*problem))


@operator(f"attention_with_sinks({PROBLEM}, Tensor sinks) -> Tensor", NAME, flops=_flops)
def attention_with_sinks(run: Run, *arguments: Any) -> Tensor:
    """A sink is the score of one more key, which has no value. This has no gradient."""
    *problem, sinks = arguments
    out, statistics = attend(run, Problem(*problem))
    run("apply_sinks", statistics=statistics, sinks=sinks, out=out)
    return out


def _dropout_factors(problem: Problem) -> Tensor:
    """Equal scores and an identity for the values bring the kernel's own mask into the open."""
    queries, keys = problem.query.shape[-2], problem.key.shape[-2]
    query = torch.zeros(*problem.heads(), queries, 1, dtype=torch.float32, device=problem.query.device)
    key, value = query.new_zeros(keys, 1), torch.eye(keys, dtype=torch.float32, device=query.device)
    parts = [
        problem._replace(query=query, key=key, value=part, mask=None, scale=1.0, causal=False, grouped=False)
        for part in value.split(largest_head(query.device) or 256, 1)
    ]
    return torch.cat([attention.constant(*part, "highest")[0] for part in parts], -1) * keys


def masked_softmax(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the weights and their log-sum-exp, in plain PyTorch. A fully masked row gets zeros, and not NaN."""
    is_masked = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_masked, 0)
    return scores.softmax(-1).masked_fill(is_masked, 0), scores.logsumexp(-1).masked_fill(is_masked[..., 0], -math.inf)


def _written_out(problem: Problem, is_real: Tensor | None = None) -> Tensor:
    """Computes attention in plain PyTorch. `is_real` says which tokens of a padded batch take part."""
    query, key, value, mask, _, places, *_ = problem
    if places is not None:
        query, key, value = (x[0, :, places.clamp(min=0)].transpose(0, 1) for x in (query, key, value))
        out = _written_out(problem._replace(query=query, key=key, value=value, places=None), places >= 0)
        return out.transpose(0, 1)[None, :, places >= 0]
    if problem.grouped:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = query @ key.mT * problem.scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if problem.causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    if is_real is not None:
        scores = scores.masked_fill(~is_real[:, None, None], -math.inf)
    weights, _ = masked_softmax(scores)
    return (weights * _dropout_factors(problem) if problem.dropout else weights).to(value.dtype) @ value


def _stock_backward(dout: Tensor, out: Tensor, statistics: Tensor, mask_wanted: bool, *args: Any) -> Any:
    problem = Problem(*args)

    def forward(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        return _written_out(
            problem._replace(query=query, key=key, value=value, mask=bias if mask_wanted else problem.mask)
        )

    return stock_gradients(
        forward, [problem.query, problem.key, problem.value, problem.mask if mask_wanted else None], dout
    )


def attend_backward(
    run: Run, dout: Tensor, out: Tensor, statistics: Tensor, mask_wanted: bool, problem: Problem, modifier: Any = None
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of the query, the key, the value and the mask."""
    mask = problem.mask
    dmask = run.empty(mask.shape, dtype=mask.dtype) if mask_wanted and mask is not None else None
    dquery, dkey, dvalue = (run.empty_like(x, dense_rows=True) for x in (problem.query, problem.key, problem.value))
    run(
        "attention_backward",
        **problem.for_native(),
        modifier=modifier,
        out=out,
        statistics=statistics,
        dout=dout,
        dquery=dquery,
        dkey=dkey,
        dvalue=dvalue,
        dmask=dmask,
    )
    return dquery, dkey, dvalue, dmask


@operator(
    backward_schema("attention", f"{PROBLEM}, {PRECISION}"),
    NAME,
    flops=lambda **given: 2 * _flops(**given),
    stock=_stock_backward,
)
def attention_backward(
    run: Run, dout: Tensor, out: Tensor, statistics: Tensor, mask_wanted: bool, *problem: Any
) -> tuple[Tensor | None, ...]:
    return attend_backward(run, dout, out, statistics, mask_wanted, Problem(*problem))


def save(
    ctx: Any,
    outputs: tuple[Tensor, ...],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    places: Tensor | None,
    **options: Any,
) -> None:
    """Saves for any operator that takes PROBLEM, and whose first and last outputs are the result and the statistics."""
    (out, *_, statistics), ctx.options = outputs, options
    ctx.save_for_backward(out, statistics, query, key, value, mask, seed, places)


def pair(forward: Operator, backward: Operator) -> None:
    """Makes one the other's gradient. They may have more arguments after the problem's."""

    @forward.gradient(save)
    def _(ctx: Any, dout: Tensor) -> Gradients:
        out, statistics, *tensors = ctx.saved_tensors
        options = ctx.options | ({"precision": ctx.precision} if "precision" in backward.parameters else {})
        dquery, dkey, dvalue, dmask = backward(dout, out, statistics, ctx.needs.mask, *tensors, **options)
        return {"query": dquery, "key": dkey, "value": dvalue, "mask": dmask}


pair(attention, attention_backward)


def _work(query: Tensor, key: Tensor, *_: Any, **__: Any) -> int:
    """Counts the scores' multiply-adds, and weighs those of under eight queries by what the target gains on them.

    A CPU has a schedule for so few, which is far ahead of stock's in 16 bits. Elsewhere they leave most lanes idle.
    """
    products: int = query.numel() * key.shape[-2]
    has_many: int = torch.sym_min(1, query.shape[-2] // 8)  # type: ignore[assignment]
    of_few = (products * 4 if query.element_size() == 2 else products // 2) if has_cpu_kernels(query.device) else 0
    return has_many * products + (1 - has_many) * of_few


def _draws(query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, *_: Any, **__: Any) -> bool:
    return dropout_p > 0


def _is_stocks_fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, grouped: bool
) -> bool:
    """Says whether stock would run its fused kernel, which saves what ours does, and not plain operators."""
    if not query.is_cpu:
        return True
    if dropout > 0 or not query.dim() == key.dim() == value.dim() == 4 or query.shape[-1] != value.shape[-1]:
        return False
    fits = all(t.stride(-1) == 1 and t.shape[: 2 - grouped] == query.shape[: 2 - grouped] for t in (query, key, value))
    return fits and (mask is None or (not mask.requires_grad and mask.dim() in (2, 4)))


def _snapshot(mask: Tensor) -> Tensor:
    """Returns a copy that broadcasts as the mask does."""
    if mask.requires_grad:
        return mask.clone()
    return without_repeats(mask).clone().expand(mask.shape)


def try_unedited_attention(*args: Any, **options: Any) -> Result:
    """Serves a caller who edits nothing but the mask afterwards, and does not mind the result's layout."""
    return try_packed_attention(None, *args, **options)


def try_packed_attention(places: Tensor | None, *args: Any, **options: Any) -> Result:
    """Does the same on [1, heads, rows, size] operands, if there are `places`. `ops::Attention` describes those."""
    problem = _problem_of(*args, **options)
    if isinstance(problem, str):
        return problem
    mask = _snapshot(problem.mask) if problem.mask is not None and problem.is_recorded() else problem.mask
    return attention(*problem._replace(mask=mask, places=places), _precision(problem.query))[0]


def try_decoding_with_sinks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor,
    scale: float,
    enable_gqa: bool = False,
) -> Result:
    """Serves one query for each head, and leaves the keys and values where they lie."""
    if is_recorded((query, key, value, mask, sinks), {}) or not has_cpu_kernels(query.device):
        return "no kernel for sinks but in inference on a CPU"
    if query.shape[-2] != 1 or unsupported_reason(query, sinks):
        return "no kernel for these sinks"
    problem = _problem_of(query, key, value, mask, scale=scale, enable_gqa=enable_gqa)
    return problem if isinstance(problem, str) else attention_with_sinks(*problem, sinks)


@route(NAME, [F.scaled_dot_product_attention], 1 << 19, _work, "attention", draws=_draws)
def try_attention(*args: Any, **options: Any) -> Result:
    """Copies what the backward pass needs, wherever stock would let the caller edit the original."""
    problem = _problem_of(*args, **options)
    if isinstance(problem, str):
        return problem
    query, key, value, mask, *others = problem
    is_fused = _is_stocks_fused(query, key, value, mask, problem.dropout, problem.grouped)
    is_saved = problem.is_recorded()
    if is_saved and mask is not None and (mask.dtype == torch.bool or not is_fused):
        mask = _snapshot(mask)
    if is_saved and not is_fused:
        query, key, value = contiguous(query), contiguous(key), value if value.is_contiguous() else contiguous(value)
    out, _ = attention(query, key, value, mask, *others, _precision(query))
    return out if is_fused or (not is_saved and out.is_contiguous()) else contiguous(out)


def unsupported_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str:
    if reason := unsupported_reason(query, key, value, mask, family="attention") or mismatch(query, key, value):
        return reason
    if (most := largest_head(query.device)) and any(size > most for size in (*query.shape[-1:], *value.shape[-1:])):
        return f"no kernel for heads of more than {most} elements on this target"
    return ""


def _problem_of(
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
) -> Problem | str:
    query, key, value, attn_mask = autocast(query, key, value, attn_mask)
    if reason := unsupported_attention(query, key, value, attn_mask) or unsupported_option(options):
        return reason
    if attn_mask is not None and is_causal:
        return "no kernel for a mask together with is_causal, which stock refuses in some cases"
    if attn_mask is not None and attn_mask.dtype != torch.float32 and (reason := mismatch(query, attn_mask)):
        return reason
    if enable_gqa and key.shape[-3:-2] != value.shape[-3:-2]:
        return "no kernel for keys and values with different numbers of heads"
    seed = draw_seed(query.device) if dropout_p > 0 else None
    settings = scale_of(query, scale), bool(is_causal), bool(enable_gqa), float(dropout_p)
    return Problem(query, key, value, attn_mask, seed, None, *settings)
