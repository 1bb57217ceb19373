"""Embedding, with a dense gradient."""

from typing import Any

from torch import Tensor

from imbrex._ops.operator import operator
from imbrex._ops.run import Run
from imbrex._runtime.native import native


@operator("embedding(Tensor input, Tensor weight, int padding_index) -> Tensor", "embedding")
def embedding(run: Run, input: Tensor, weight: Tensor, padding_index: int) -> Tensor:
    """`padding_index` is -1 if there is none."""
    out = run.empty((*input.shape, *weight.shape[-1:]), dtype=weight.dtype)
    run(native.embedding, input, weight, out)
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
    run(native.embedding_backward, dout, input, padding_index, dweight)
    return dweight


def _save(ctx: Any, out: Tensor, input: Tensor, weight: Tensor, padding_index: int) -> None:
    ctx.options = weight.shape[0], padding_index
    ctx.save_for_backward(input)


@embedding.gradient(_save)
def _(ctx: Any, dout: Tensor) -> tuple[None, Tensor, None]:
    return None, embedding_backward(dout, *ctx.saved_tensors, *ctx.options), None
