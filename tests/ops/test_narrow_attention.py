"""Attention in int16 stays far more accurate than an int8 product, and leaves to fp32 what it cannot hold."""

from functools import partial

import imbrex
import pytest
import torch
import torch.nn.functional as F
from imbrex._cli.bench.timing import arithmetic_probe
from imbrex.functional import scaled_dot_product_attention as attention
from reference import both_ways
from torch import inf, nan, randn


def at(precision, *operands, upstream=None, **options):
    def attend(*args):
        with imbrex.precision(precision):
            return attention(*args, **options)

    return both_ways(attend, operands, upstream=upstream)


def assert_rows_near(q, k, v, upstream=None, most=5e-3, **options):
    """Checks each token's row. Under a causal mask the first query has no gradient, so a row may err by its median."""
    upstream = randn(*q.shape[:-1], v.shape[-1]) if upstream is None else upstream
    stock = partial(F.scaled_dot_product_attention, **options)
    exact = both_ways(stock, [x.double() for x in (q, k, v)], upstream=upstream)
    for got, expected in zip(at("int8", q, k, v, upstream=upstream, **options), exact, strict=True):
        sizes = expected.norm(dim=-1)
        assert ((got - expected).norm(dim=-1) <= most * (sizes + sizes.median())).all()


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("queries", "keys", "size", "value_size"), [(64, 64, 32, 32), (197, 301, 64, 40), (65, 99, 33, 80)]
)
@pytest.mark.parametrize("kind", ["none", "causal", "documents"])
def test_shapes_and_masks(queries, keys, size, value_size, kind):
    q, (k, v) = randn(queries, 4, size).transpose(0, 1), (randn(2, keys, each) for each in (size, value_size))
    mask = torch.arange(queries)[:, None] // 37 == torch.arange(keys) // 37 if kind == "documents" else None
    assert_rows_near(q, k, v, attn_mask=mask, is_causal=kind == "causal", enable_gqa=True)


def test_only_int8_allows_it():
    operands = randn(3, 2, 100, 32)
    exact = at("highest", *operands)
    assert_same_bits(at("high", *operands), exact)
    if arithmetic_probe("high").amount:
        assert not any(map(torch.equal, at("int8", *operands), exact))


def test_equal_elements_do_not_overflow():
    q, k, v = torch.ones(3, 1, 480, 64)
    v = v * (torch.arange(64) == 0)
    out, _, _, dvalue = at("int8", q, k, v, upstream=v)
    torch.testing.assert_close([out, dvalue], [v, v], rtol=5e-3, atol=0)


def test_a_long_row_keeps_the_small_weights_beside_a_sink():
    q, k, v = randn(1, 64, 32) * 0.3, randn(1, 4000, 32), randn(1, 4000, 32) + 1
    q[..., 0], k[..., 0], k[:, 0, 0], v[:, 0] = 4, 0, 18, 0.01
    assert_rows_near(q, k, v)


def test_keys_with_a_large_common_offset():
    q, k, v = randn(3, 2, 300, 64)
    assert_rows_near(q, k + 30 * randn(64), v, most=2e-2)


def test_later_tokens_cost_earlier_ones_no_digits():
    q, k, v = randn(3, 1, 128, 32)
    before = at("int8", q, k, v, is_causal=True)[0]
    k[:, 70:] *= 10
    v[:, 70:] *= 1e6
    assert_same_bits(at("int8", q, k, v, is_causal=True)[0][:, :70], before[:, :70])


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e-12, 1e12, 1e25])
def test_any_magnitude(scale):
    q, k, v, upstream = randn(4, 1, 100, 32)
    assert_rows_near(q, k, v * scale, upstream)
    assert_rows_near(q, k, v, upstream * scale)


@pytest.mark.parametrize("value", [nan, inf, 1e4])
@pytest.mark.parametrize("operand", [0, 1])
def test_a_head_with_huge_or_non_finite_scores_is_done_in_fp32(operand, value):
    operands = randn(3, 2, 100, 32)
    operands[operand, 0, 50, 3] = value
    narrow, exact = ([x[0] for x in at(precision, *operands, is_causal=True)] for precision in ("int8", "highest"))
    assert_same_bits(narrow, exact)


@pytest.mark.parametrize("hidden", [-inf, torch.finfo(torch.float32).min, nan])
def test_rows_that_see_no_key(hidden):
    operands, mask = randn(3, 1, 100, 32), torch.zeros(100, 100).index_fill(0, torch.tensor([3, 64]), hidden)
    narrow, exact = (at(precision, *operands, attn_mask=mask) for precision in ("int8", "highest"))
    torch.testing.assert_close(narrow, exact, rtol=0, atol=3e-3, equal_nan=True)


def test_the_bits_do_not_depend_on_the_threads():
    operands, results = randn(3, 3, 300, 32), []
    window = (torch.arange(300)[:, None] - torch.arange(300)).abs() < 71
    for threads in 1, 2, 20:
        torch.set_num_threads(threads)
        results.append(at("int8", *operands, attn_mask=window))
    assert_same_bits(results[1:], results[:1] * 2)
