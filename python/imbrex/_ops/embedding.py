"""Takes over embedding, with a dense gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.eligibility import (
    unsupported_option,
    unsupported_reason,
)
from imbrex._dispatch.operator import Gradients, operator
from imbrex._dispatch.routes import Result, larger, route
from imbrex._dispatch.run import Run
from imbrex._runtime.target import is_gpu


@operator("embedding(Tensor input, Tensor weight, int padding_index) -> Tensor", "embedding")
def embedding(run: Run, input: Tensor, weight: Tensor, padding_index: int) -> Tensor:
    """`padding_index` is -1 if there is none."""
    out = run.empty((*input.shape, *weight.shape[-1:]), dtype=weight.dtype)
    run("embedding", indices=input, weight=weight, out=out)
    return out


def _stock_backward(dout: Tensor, input: Tensor, words: int, padding_index: int) -> Tensor:
    rows = dout.masked_fill((input == padding_index).unsqueeze(-1), 0).reshape(input.numel(), dout.shape[-1])
    return rows.new_zeros(words, dout.shape[-1]).index_add(0, input.flatten(), rows)


@operator(
    "embedding_backward(Tensor dout, Tensor input, SymInt words, int padding_index) -> Tensor",
    "embedding",
    stock=_stock_backward,
)
def embedding_backward(run: Run, dout: Tensor, input: Tensor, words: int, padding_index: int) -> Tensor:
    dweight = run.empty((words, dout.shape[-1]), is_gradient=True)
    run("embedding_backward", dout=dout, indices=input, padding_index=padding_index, dweight=dweight)
    return dweight


def _save(ctx: Any, input: Tensor, weight: Tensor, padding_index: int) -> None:
    ctx.words, ctx.padding_index = weight.shape[0], padding_index
    ctx.save_for_backward(input)


@embedding.gradient(_save)
def _(ctx: Any, dout: Tensor) -> Gradients:
    (input,) = ctx.saved_tensors
    return {"weight": embedding_backward(dout, input, ctx.words, ctx.padding_index)}


def _work(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return larger(input.numel(), weight.numel())  # type: ignore[no-any-return]


@route("embedding", [F.embedding], 1 << 18, _work)
def try_embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Result:
    options = {"max_norm": max_norm, "scale_grad_by_freq": scale_grad_by_freq or None, "sparse": sparse or None}
    if reason := unsupported_reason(weight, input) or unsupported_option(options):
        return reason
    words = weight.shape[0] if weight.dim() > 0 else 0
    if padding_idx is not None and not -words <= padding_idx < words:
        raise IndexError(f"embedding: padding_idx must be in [{-words}, {words}), but is {padding_idx}")
    padding_index = -1 if padding_idx is None else padding_idx + words if padding_idx < 0 else padding_idx
    return embedding(input.long() if input.dtype == torch.int32 else input, weight, padding_index)


def _takes_rows(table: Tensor, index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.int64 and table.dim() == 2 and table.requires_grad


@route(
    "embedding", [Tensor.__getitem__], 1 << 17, lambda table, index: index.numel() * table.shape[1], applies=_takes_rows
)
def try_taking_rows(table: Tensor, index: Tensor) -> Result:
    """Takes the call with which experts gather their tokens. Stock's gradient of it adds one element at a time."""
    if reason := unsupported_reason(table, index):
        return reason
    if is_gpu(table.device) or index.numel() == 0 or not table.is_contiguous():
        return "no kernel on a GPU, for no indices, or for a table with gaps"
    index = torch.where(index < 0, index + table.shape[0], index)  # A plan cannot ask whether any counts from the end.
    return embedding(index, table, -1) if index.is_contiguous() else "no kernel for indices with gaps"
