"""Tests attention for the few queries of decoding, which has a schedule of its own."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from imbrex._ops.attention import try_decoding_with_sinks
from imbrex._runtime.target import host_traits
from imbrex.functional import scaled_dot_product_attention as attention
from reference import ATTENTION, assert_near, assert_operator, both_ways
from strategies import broadcasting_to
from torch import inf, nan, randn

LOWEST = torch.finfo(torch.float32).min


def cached(batch, heads, length, size, dtype=torch.float32):
    """Returns the filled part of a KV cache, whose other places hold NaN."""
    buffer = torch.full((batch + 1, heads + 1, length + 9, size), nan, dtype=dtype)
    return buffer[1:, 1:, 2 : 2 + length].copy_(randn(batch, heads, length, size))


def assert_right(query, key, value, mask=None):
    def stock(dtype):
        bias = mask if mask is None or mask.dtype is torch.bool else mask.to(dtype)
        return F.scaled_dot_product_attention(query.to(dtype), key.to(dtype), value.to(dtype), bias, enable_gqa=True)

    assert_near(attention(query, key, value, mask, enable_gqa=True), stock(query.dtype), stock(torch.float64))


@given(
    st.data(),
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.sampled_from([1, 2, 3, 4, 7])),
    st.sampled_from([1, 1, 2, 5, 8]),
    st.sampled_from([1, 2, 3, 4, 7, 17, 66, 127, 128, 129, 403]),
    st.tuples(*[st.sampled_from([5, 16, 64, 65, 80])] * 2),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_shapes_formats_and_masks(data, counts, queries, keys, sizes, dtype):
    batch, heads, group = counts
    query = randn(batch, queries, heads * group, sizes[0], dtype=dtype).transpose(1, 2)
    key, value = (cached(batch, heads, keys, size, dtype) for size in sizes)
    if data.draw(st.booleans()):  # The heads of a projection's result lie side by side.
        key, value = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (key, value))
    bias = randn(data.draw(broadcasting_to((*query.shape[:3], keys)).filter(lambda shape: len(shape) > 1)))
    assert_right(query, key, value, data.draw(st.sampled_from([None, bias > -0.5, bias.to(dtype)])))


@pytest.mark.parametrize("hidden", [False, -inf, LOWEST])
def test_keys_that_a_mask_hides_at_either_end_are_not_read(hidden):
    place = torch.arange(2000)
    first, end = torch.tensor([[0, 1], [3, 700], [531, 1999]]).T[..., None, None, None]
    seen = (place >= first) & (place < end)
    mask = seen if hidden is False else torch.where(seen, 0.0, hidden)
    query, key, value = randn(3, 4, 1, 16), *randn(2, 3, 2, 2000, 16)
    assert_right(query, key, value, mask)
    spoilt = [x.masked_fill(~seen.mT, nan) for x in (key, value)]
    assert attention(query, *spoilt, mask, enable_gqa=True).equal(attention(query, key, value, mask, enable_gqa=True))


@pytest.mark.parametrize("hidden", [False, -inf, LOWEST])
@pytest.mark.parametrize("pattern", ["sinks and window", "drafted tokens", "blind query", "blind entry"])
def test_masks_both_ways(hidden, pattern):
    query, key = torch.arange(4)[:, None], torch.arange(700)
    seen = {
        "sinks and window": (key < 3) | (key > 600 + query),
        "drafted tokens": key <= 500 + query,
        "blind query": (key > 300) & (query > 0),
        "blind entry": key < torch.tensor([0, 130])[:, None, None, None],
    }[pattern]
    mask = seen if hidden is False else torch.where(seen, 0.0, hidden)
    assert_operator(ATTENTION, randn(2, 4, 4, 16), *randn(2, 2, 2, 700, 16), attn_mask=mask, enable_gqa=True)


@pytest.mark.parametrize("keys", [2048, 7000])
def test_threads_change_no_bit(keys):
    operands, results = (randn(1, 9, 1, 32), cached(1, 3, keys, 32), cached(1, 3, keys, 32)), []
    assert_right(*operands)
    for threads in 1, 2, 16:
        torch.set_num_threads(threads)
        results.append(attention(*operands, enable_gqa=True))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("operand", range(4))
def test_nan_reaches_its_own_head_alone(operand):
    operands = randn(1, 3, 1, 8), randn(1, 3, 301, 8), randn(1, 3, 301, 8), torch.zeros(1, 3, 1, 301)
    operands[operand][0, 1, -1, -1] = nan
    assert attention(*operands).isnan().any(-1).flatten().tolist() == [False, True, False]


def test_huge_scores_keep_their_gradients():
    """One ulp of these scores is over 100, so the backward pass has to round them exactly as its statistics did."""
    operands = randn(6, 1, 64) * 1e5, randn(6, 200, 64) * 1e5, randn(6, 200, 8)
    ours, exact = both_ways(attention, operands), both_ways(F.scaled_dot_product_attention, operands)
    torch.testing.assert_close([ours[0], ours[3]], [exact[0], exact[3]])


@pytest.mark.skipif(not host_traits().has_cpu_kernels, reason="other targets take a sink as one more key")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sinks(dtype):
    def by_stock(query, key, value, mask, sinks):
        return torch.cat([query @ key.mT * 0.3 + mask, sinks], -1).softmax(-1)[..., :-1] @ value

    mask = torch.where(torch.arange(300) >= torch.tensor([0, 200, 300])[:, None, None, None], 0, -inf)
    sinks = torch.tensor([-200.0, 0, 5, 200])[:, None, None].expand(3, -1, -1, -1)
    operands = [x.to(dtype) for x in (randn(3, 4, 1, 16), *randn(2, 3, 4, 300, 16), mask, sinks)]
    ours = try_decoding_with_sinks(*operands, scale=0.3)
    assert_near(ours, by_stock(*operands), by_stock(*(x.double() for x in operands)))
    assert isinstance(try_decoding_with_sinks(operands[0].requires_grad_(), *operands[1:], scale=0.3), str)
