"""Computes the gated delta rule, a linear attention whose state forgets and overwrites (Yang et al., 2024)."""

from typing import Any

import torch
from torch import Tensor

from imbrex._dispatch.eligibility import unsupported_reason
from imbrex._dispatch.operator import Gradients, operator
from imbrex._dispatch.run import Run
from imbrex._runtime.counters import record_fallback
from imbrex._runtime.target import has_cpu_kernels

NAME = "gated_delta_rule"
_SEGMENT = 512  # The gates' gradient is a running sum, whose rounding errors grow over at most this many tokens.
_PROBLEM = "Tensor query, Tensor key, Tensor value, Tensor g, Tensor beta, Tensor? state"


def _flops(key: Tensor, value: Tensor) -> int:
    return 7 * key.numel() * value.shape[-1]


def _empty_state(run: Run, key: Tensor, value: Tensor) -> Tensor:
    return run.empty((key.shape[0], *key.shape[2:], value.shape[3]), dtype=torch.float32)


@operator(f"delta_rule({_PROBLEM}) -> (Tensor, Tensor, Tensor)", NAME, flops=_flops, can_be_planned=False)
def delta_rule(
    run: Run, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the result, the final state, and by how much the state missed each value."""
    out, final, residual = run.empty(value.shape), _empty_state(run, key, value), run.empty(value.shape)
    run(
        "delta_rule",
        query=query,
        key=key,
        decay=g.exp(),
        beta=beta,
        initial_state=state,
        value=value,
        residual=residual,
        out=out,
        final_state=final,
    )
    return out, final, residual


@operator(
    f"delta_rule_backward(Tensor dout, Tensor? dfinal, Tensor residual, {_PROBLEM})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    NAME,
    flops=lambda key, value: 2 * _flops(key, value),
    can_be_planned=False,
)
def delta_rule_backward(
    run: Run,
    dout: Tensor,
    dfinal: Tensor | None,
    residual: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
) -> tuple[Tensor, ...]:
    """Returns the gradients of the query, the key, `beta * residual` and the initial state."""
    dquery, dkey, ddelta = run.empty(query.shape), run.empty(key.shape), run.empty(value.shape)
    dstate = _empty_state(run, key, value)
    run(
        "delta_rule_backward",
        query=query,
        key=key,
        decay=g.exp(),
        beta=beta,
        initial_state=state,
        residual=residual,
        dout=dout,
        dfinal_state=dfinal,
        dquery=dquery,
        dkey=dkey,
        ddelta=ddelta,
        dinitial_state=dstate,
    )
    return dquery, dkey, ddelta, dstate


def _save(
    ctx: Any,
    outputs: tuple[Tensor, ...],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
) -> None:
    _, final, residual = outputs
    ctx.save_for_backward(final, residual, query, key, value, g, beta, state)


@delta_rule.gradient(_save, outputs=2)
def _(ctx: Any, dout: Tensor | None, dfinal: Tensor | None) -> Gradients:
    final, residual, query, key, value, g, beta, state = ctx.saved_tensors
    dout = torch.zeros_like(value) if dout is None else dout
    dquery, dkey, ddelta, dstate = delta_rule_backward(dout, dfinal, residual, query, key, value, g, beta, state)
    dvalue = ddelta * beta.unsqueeze(-1)
    # To raise g at one token is to scale all later results, and to undo that for the later values.
    dg = ((query * dquery).sum(-1) - (value * dvalue).sum(-1)).flip(1).cumsum(1).flip(1)
    dg = dg if dfinal is None else dg + (final * dfinal).sum((-2, -1)).unsqueeze(1)
    dbeta, dstate = (ddelta * residual).sum(-1), None if state is None else dstate
    return {"query": dquery, "key": dkey, "value": dvalue, "g": dg, "beta": dbeta, "state": dstate}


def _stock(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, state: Tensor | None) -> Any:
    state = value.new_zeros(len(key), *key.shape[2:], value.shape[3]) if state is None else state
    outs = []
    for q, k, v, decay, b in zip(*(t.unbind(1) for t in (query, key, value, g.exp(), beta)), strict=True):
        state = state * decay[..., None, None]
        delta = (v - (k.unsqueeze(-1) * state).sum(-2)) * b.unsqueeze(-1)
        state = state + k.unsqueeze(-1) * delta.unsqueeze(-2)
        outs.append((q.unsqueeze(-1) * state).sum(-2))
    return torch.stack(outs, 1) if outs else value.clone(), state


def _check(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, state: Tensor | None) -> None:
    if key.dim() != 4 or value.dim() != 4 or key.shape[2] == 0 or value.shape[2] % key.shape[2] != 0:
        raise ValueError(
            f"{NAME}: key and value must be [batch, length, heads, size], with a whole number of value heads for each"
            f" key head, but are {list(key.shape)} and {list(value.shape)}"
        )
    tokens, states = (*key.shape[:2], value.shape[2]), (len(key), value.shape[2], key.shape[3], value.shape[3])
    shapes = key.shape, (*tokens, value.shape[3]), tokens, tokens, states
    names, tensors = ("query", "value", "g", "beta", "initial_state"), (query, value, g, beta, state)
    for name, tensor, shape in zip(names, tensors, shapes, strict=True):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{NAME}: {name} must have shape {list(shape)}, but has {list(tensor.shape)}")


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    *,
    scale: float | None,
    normalises: bool,
) -> tuple[Tensor, Tensor]:
    _check(query, key, value, g, beta, state)
    dtype, reason = query.dtype, unsupported_reason(query, key, value, g, beta, state)
    if not reason and (not has_cpu_kernels(query.device) or key.numel() * value.numel() == 0):
        reason = "no kernel on this target, or for an empty tensor"
    wide = torch.promote_types(dtype, torch.float32)
    query, key, value, g, beta = (t.to(wide) for t in (query, key, value, g, beta))
    state = None if state is None else state.to(wide)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if normalises:
        query, key = (
            t * ((t * t).sum(-1, keepdim=True) + 1e-6).rsqrt().mul(by) for t, by in ((query, scale), (key, 1))
        )
    else:
        query = query * scale
    if (group := value.shape[2] // key.shape[2]) != 1:
        query, key = query.repeat_interleave(group, 2), key.repeat_interleave(group, 2)
    if reason:
        record_fallback(NAME, reason)
        out, final = _stock(query, key, value, g, beta, state)
        return out.to(dtype), final
    tensors, outs, final = (query, key, value, g, beta), [], state
    for segment in (
        [tensors] if key.shape[1] <= _SEGMENT else zip(*(t.split(_SEGMENT, 1) for t in tensors), strict=True)
    ):
        out, final, _ = delta_rule(*segment, final)
        outs.append(out)
    return (torch.cat(outs, 1) if len(outs) > 1 else outs[0]).to(dtype), final
