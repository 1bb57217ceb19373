"""Flash attention in Triton, with the algorithm and the block sizes of Triton's own tutorial.

Nothing is tuned for a CPU. The tensors are contiguous, with the shape (batch, heads, tokens, size), and the tokens
are a multiple of 128.
"""

import math
from typing import Any

import imbrex
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = math.log2(math.e)  # Scores are kept in base 2, since `exp2` is the cheaper exponential.
CONFIGS = [
    triton.Config({"QUERIES": queries, "KEYS": keys}, num_stages=stages, num_warps=warps)
    for queries in (64, 128)
    for keys in (32, 64)
    for stages in (2, 3, 4)
    for warps in (4, 8)
]


@triton.jit
def tokens_of(x, tokens, BLOCK: tl.constexpr, SIZE: tl.constexpr):
    """Describes the program's own head of a tensor."""
    return tl.make_tensor_descriptor(x + tl.program_id(1) * tokens * SIZE, [tokens, SIZE], [SIZE, 1], [BLOCK, SIZE])


@triton.jit
def attend(state, queries, keys, values, rows, first, end, scale, KEYS: tl.constexpr, IS_MASKED: tl.constexpr):
    """Adds the keys from `first` to `end` to an online softmax."""
    output, total, largest = state
    for start in range(first, end, KEYS):
        scores = tl.dot(queries, keys.load([start, 0]).T)
        if IS_MASKED:
            scores += tl.where(rows[:, None] >= start + tl.arange(0, KEYS)[None, :], 0, -1e9)
        now_largest = tl.maximum(largest, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - now_largest[:, None])
        decay = tl.exp2(largest - now_largest)
        total, largest = total * decay + tl.sum(weights, 1), now_largest
        output = tl.dot(weights.to(queries.dtype), values.load([start, 0]), output * decay[:, None])
    return output, total, largest


@triton.autotune(CONFIGS, key=["tokens", "SIZE", "IS_CAUSAL"])
@triton.jit
def forward(
    q, k, v, y, log_totals, tokens, scale,
    SIZE: tl.constexpr, IS_CAUSAL: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * QUERIES
    rows = first + tl.arange(0, QUERIES)
    queries = tokens_of(q, tokens, QUERIES, SIZE).load([first, 0])
    keys, values = tokens_of(k, tokens, KEYS, SIZE), tokens_of(v, tokens, KEYS, SIZE)
    nothing = tl.zeros([QUERIES], tl.float32)
    state = tl.zeros([QUERIES, SIZE], tl.float32), nothing, nothing - float("inf")
    state = attend(state, queries, keys, values, rows, 0, first if IS_CAUSAL else tokens, scale, KEYS, False)
    if IS_CAUSAL:
        state = attend(state, queries, keys, values, rows, first, first + QUERIES, scale, KEYS, True)
    output, total, largest = state
    tl.store(log_totals + tl.program_id(1) * tokens + rows, largest + tl.log2(total))
    tokens_of(y, tokens, QUERIES, SIZE).store([first, 0], (output / total[:, None]).to(queries.dtype))


@triton.jit
def places(rows, SIZE: tl.constexpr):
    return rows[:, None] * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def row_products(y, dy, deltas, SIZE: tl.constexpr):
    rows = tl.program_id(0) * 128 + tl.arange(0, 128)
    at = places(rows, SIZE)
    tl.store(deltas + rows, tl.sum(tl.load(y + at) * tl.load(dy + at).to(tl.float32), 1))


@triton.jit
def add_queries(dk, dv, keys, values, own, head, first, end, scale, STEP: tl.constexpr, IS_MASKED: tl.constexpr):
    """Adds what the queries from `first` to `end` give to the gradients of a block of keys and values."""
    q, _, _, dy, log_totals, deltas = head
    for start in range(first, end, STEP):
        rows = start + tl.arange(0, STEP)
        queries, gradients = tl.load(q + places(rows, keys.shape[1])), tl.load(dy + places(rows, keys.shape[1]))
        weights = tl.exp2(tl.dot(keys, queries.T) * scale - tl.load(log_totals + rows)[None, :])
        if IS_MASKED:
            weights = tl.where(rows[None, :] >= own[:, None], weights, 0)
        dv += tl.dot(weights.to(keys.dtype), gradients)
        dscores = weights * (tl.dot(values, gradients.T) - tl.load(deltas + rows)[None, :])
        dk += tl.dot(dscores.to(keys.dtype), queries)
    return dk, dv


@triton.jit
def add_keys(dq, queries, gradients, own, head, first, end, scale, STEP: tl.constexpr, IS_MASKED: tl.constexpr):
    """Adds what the keys from `first` to `end` give to the gradient of a block of queries."""
    _, k, v, _, log_totals, deltas = head
    log_total, delta = tl.load(log_totals + own)[:, None], tl.load(deltas + own)[:, None]
    for start in range(first, end, STEP):
        rows = start + tl.arange(0, STEP)
        keys, values = tl.load(k + places(rows, queries.shape[1])), tl.load(v + places(rows, queries.shape[1]))
        weights = tl.exp2(tl.dot(queries, keys.T) * scale - log_total)
        if IS_MASKED:
            weights = tl.where(own[:, None] >= rows[None, :], weights, 0)
        dq += tl.dot((weights * (tl.dot(gradients, values.T) - delta)).to(keys.dtype), keys)
    return dq


@triton.jit
def backward(q, k, v, dy, log_totals, deltas, dq, dk, dv, tokens, scale, SIZE: tl.constexpr, IS_CAUSAL: tl.constexpr):
    """Each program owns 128 tokens, first as keys and then as queries, so that no two write one gradient."""
    before, first = tl.program_id(1) * tokens, tl.program_id(0) * 128
    own, end, skipped = first + tl.arange(0, 128), first + 128, before * SIZE
    head = q + skipped, k + skipped, v + skipped, dy + skipped, log_totals + before, deltas + before
    at, nothing, in_base_e = skipped + places(own, SIZE), tl.zeros([128, SIZE], tl.float32), scale * 0.6931471805599453

    keys, values, dkeys, dvalues = tl.load(k + at), tl.load(v + at), nothing, nothing
    if IS_CAUSAL:
        dkeys, dvalues = add_queries(dkeys, dvalues, keys, values, own, head, first, end, scale, 16, True)
    later = end if IS_CAUSAL else 0
    dkeys, dvalues = add_queries(dkeys, dvalues, keys, values, own, head, later, tokens, scale, 32, False)
    tl.store(dk + at, dkeys * in_base_e)
    tl.store(dv + at, dvalues)

    queries, gradients, dqueries = tl.load(q + at), tl.load(dy + at), nothing
    if IS_CAUSAL:
        dqueries = add_keys(dqueries, queries, gradients, own, head, first, end, scale, 16, True)
    dqueries = add_keys(dqueries, queries, gradients, own, head, 0, first if IS_CAUSAL else tokens, scale, 32, False)
    tl.store(dq + at, dqueries * in_base_e)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
        batch, heads, tokens, size = q.shape
        y, log_totals = torch.empty_like(q), q.new_empty(batch, heads, tokens, dtype=torch.float32)
        ctx.arguments = tokens, LOG2_E / math.sqrt(size), size, is_causal
        forward[lambda meta: (tokens // meta["QUERIES"], batch * heads)](q, k, v, y, log_totals, *ctx.arguments)
        ctx.save_for_backward(q, k, v, y, log_totals)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, y, log_totals = ctx.saved_tensors
        batch, heads, tokens, size = q.shape
        dy, deltas, gradients = dy.contiguous(), torch.empty_like(log_totals), [torch.empty_like(q) for _ in range(3)]
        row_products[(deltas.numel() // 128,)](y, dy, deltas, size)
        backward[tokens // 128, batch * heads](q, k, v, dy, log_totals, deltas, *gradients, *ctx.arguments)
        return *gradients, None


if __name__ == "__main__":
    imbrex.triton.enable()
    q, k, v, dy = (torch.randn(1, 2, 256, 64, dtype=torch.float16, requires_grad=True) for _ in range(4))
    results = []
    for y in (
        Attention.apply(q, k, v, True),
        F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True),
    ):
        results.append([each.double() for each in (y, *torch.autograd.grad(y, (q, k, v), dy.to(y.dtype)))])
    torch.testing.assert_close(*results, rtol=0, atol=1e-2)
    print("The result and the gradients agree with float64.")
