"""Rules for attention, whole or in steps. Padding is what it hides, as a key, from every query."""

import math
from typing import Any

import torch
from torch import Tensor

from imbrex._padding.flow import Flow, Marks
from imbrex._padding.marks import DIFFERS, HIDDEN, ZERO, Read, any_along, flagged, has


def _rows(flow: Flow, tensor: Tensor) -> Tensor:
    differs = flow.differs(tensor)
    return differs if differs.shape[-1] == 1 else any_along(differs, -1)


def _mask_values(flow: Flow, mask: Tensor | None) -> Tensor:
    if (values := flow.values(mask)) is None:
        raise Read
    return torch.atleast_2d(values)  # type: ignore[no-any-return]


def _attend(flow: Flow, queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """Takes the marked queries as a column, and the marked keys as a row. A boolean mask is true where it shows."""
    visible = mask > flow.hiding if mask.is_floating_point() else mask
    if (keys & any_along(visible, -2)).any():
        raise Read
    flow.has_hidden_keys = True
    if mask.is_floating_point():  # A query that sees no key attends to all those that are hidden by a finite number.
        is_blind = ~any_along(visible, -1) & any_along(mask > -math.inf, -1)
        return queries | (is_blind & keys.any(-1, keepdim=True))
    return queries


def attention(
    flow: Flow, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **options: Any
) -> Marks:
    flow.require_exact(attn_mask)
    queries, keys = _rows(flow, query), _rows(flow, key).mT
    values = _rows(flow, value).mT
    if options.get("enable_gqa"):
        keys, values = keys.any(-3, keepdim=True), values.any(-3, keepdim=True)
    if (keys := keys | values).any():
        queries = _attend(flow, queries, keys, _mask_values(flow, attn_mask))
    return flagged(queries, DIFFERS)


def fused_attention(flow: Flow, query: Tensor, key_t: Tensor, *args: Any) -> Marks:
    """It takes a bias, and then either flags that hide or the sinks' scores."""
    value, bias, hidden = args[2:5]
    flow.require_exact(args[3:])
    queries, keys = _rows(flow, query), flow.differs(key_t).any(-2, keepdim=True) | _rows(flow, value).mT
    if keys.any():
        has_flags = hidden is not None and hidden.dtype == torch.bool
        queries = _attend(flow, queries, keys, ~_mask_values(flow, hidden) if has_flags else _mask_values(flow, bias))
    return flagged(queries, DIFFERS)


def multi_head_attention(flow: Flow, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Marks:
    """Its tensors are [length, batch, features], and its boolean masks are true where they hide."""
    flow.require_exact(args, options)
    if query.dim() != 3 or len(args) > 11:
        raise Read
    queries, keys = _rows(flow, query).transpose(0, 1), (_rows(flow, key) | _rows(flow, value)).permute(1, 2, 0)
    if keys.any():
        mask = _mask_values(flow, options.get("key_padding_mask")).unsqueeze(1)
        is_finite = mask.is_floating_point() and bool(((mask <= flow.hiding) & (mask > -math.inf)).any())
        if is_finite and options.get("attn_mask") is not None:  # Together they could hide every key from a query.
            raise Read
        queries = _attend(flow, queries, keys, mask if mask.is_floating_point() else ~mask)
    marks = flagged(queries, DIFFERS)
    of_results = iter([marks.transpose(0, 1), marks if options.get("average_attn_weights", True) else marks[:, None]])
    return lambda result: next(of_results)


def softmax(flow: Flow, input: Tensor, dim: int, *_: Any, **__: Any) -> Marks:
    marks = flow.marks(input)
    hidden = has(marks, HIDDEN)
    hidden = hidden & ~hidden.all(dim, keepdim=True)
    spoiled = (has(marks, DIFFERS) & ~hidden).any(dim, keepdim=True)
    return flagged(hidden, ZERO) | flagged(spoiled & ~hidden, DIFFERS)


def matmul(flow: Flow, input: Tensor, other: Tensor) -> Marks:
    """A marked row of `other` reaches only those rows of the result in which its factor is not zero."""
    if other.dim() == 1:
        flow.require_exact(other)
        return flagged(flow.differs(input).any(-1), DIFFERS)
    rows, spoiled = _rows(flow, input), flow.differs(other)
    if input.dim() < 2:
        raise Read
    if not spoiled.any():
        return flagged(rows, DIFFERS)
    zeros = flow.zeros(input, may_look=spoiled.shape[-2] > 1)
    if spoiled.shape[-2] == 1 or zeros.shape[-1] == 1:
        return flagged(rows | spoiled.any(-2, keepdim=True), DIFFERS)
    reached = torch.matmul((~zeros).float(), spoiled.float()) > 0
    flow.has_hidden_keys = flow.has_hidden_keys or (
        not (reached & zeros.any(-1, keepdim=True)).any() and bool(zeros.any())
    )
    return flagged(rows | reached, DIFFERS)


def added_matmul(flow: Flow, input: Tensor, *args: Any, beta: Any = 1, alpha: Any = 1, **operands: Any) -> Marks:
    flow.require_exact(beta, alpha)
    marks = matmul(flow, *args, *(operands[name] for name in sorted(operands)))
    assert isinstance(marks, Tensor)
    return marks | flow.marks(input) & DIFFERS
