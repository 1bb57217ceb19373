import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from imbrex.functional import scaled_dot_product_attention as attention
from reference import ATTENTION, assert_near, assert_operator, assert_same_function, both_ways
from strategies import broadcasting_to, positive, small, tensors
from torch import inf, nan, randn

head_sizes = st.sampled_from([1, 7, 16, 24, 64, 80])


@given(st.data(), small, small, positive, positive, head_sizes, head_sizes)
def test_shapes_strides_and_masks(data, batch, heads, queries, keys, size, value_size):
    group = data.draw(st.sampled_from([1, 1, 3]))
    shapes = (batch, heads * group, queries, size), (batch, heads, keys, size), (batch, heads, keys, value_size)
    q, k, v = (data.draw(tensors(shape, expanded=False)) for shape in shapes)
    kind = data.draw(st.sampled_from(["none", "causal", "boolean", "additive"]))
    mask = data.draw(broadcasting_to((*q.shape[:3], keys)).filter(lambda shape: len(shape) > 1).flatmap(tensors))
    mask = {"boolean": mask > -0.5, "additive": mask}.get(kind)
    upstream = data.draw(tensors((*q.shape[:3], value_size)))
    options = {"is_causal": kind == "causal", "enable_gqa": group > 1}
    # A gradient that is zero in theory, such as a bias's that is constant along the keys, is left with rounding.
    assert_same_function(
        attention, torch.nn.functional.scaled_dot_product_attention, (q, k, v, mask), options, upstream, upstream.norm()
    )


@pytest.mark.parametrize(
    "shapes",
    [
        [(9, 8), (11, 8), (11, 4)],
        [(3, 9, 8), (11, 8), (1, 11, 4)],
        [(1, 2, 9, 8), (3, 2, 11, 8), (3, 1, 11, 4)],
        [(2, 2, 2, 9, 8)] * 3,
        [(0, 2, 9, 8)] * 3,
        [(1, 2, 0, 8), (1, 2, 5, 8), (1, 2, 5, 8)],
        [(1, 2, 5, 8), (1, 2, 0, 8), (1, 2, 0, 8)],
    ],
)
def test_any_rank_broadcast_or_empty(shapes):
    assert_operator(ATTENTION, *map(randn, shapes))


@pytest.mark.parametrize("hidden", [-inf, torch.finfo(torch.float32).min, -1e9, False])
@pytest.mark.parametrize("pattern", ["causal", "left padding", "right padding", "blind rows"])
def test_masks_that_hide_whole_blocks(hidden, pattern):
    query, key = torch.arange(600)[:, None], torch.arange(600)[None]
    seen = {"causal": key <= query, "left padding": key > 500, "right padding": key < 30}.get(pattern)
    seen = (key <= query) & (query % 200 > 90) if seen is None else seen
    if pattern == "blind rows" and hidden == -1e9:
        hidden = -1e30  # float32 and float64 would round the scores away differently
    mask = seen if hidden is False else torch.zeros(seen.shape).masked_fill(~seen, hidden)
    assert_operator(ATTENTION, *randn(3, 1, 2, 600, 8), attn_mask=mask)


QUERY, KEY = torch.arange(500)[:, None], torch.arange(500)
PATTERNS = {
    "documents": (QUERY // 130 == KEY // 130) & (KEY <= QUERY),
    "window": (QUERY - KEY).abs() < 70,
    "sinks and window": (KEY <= QUERY) & ((KEY < 3) | (QUERY - KEY < 20)),
    "one hole": (QUERY != 301) | (KEY != 250),
    "one key": (QUERY == 301) & (KEY == 250),
    "by head": (KEY - QUERY) * torch.tensor([1, -1, 0])[:, None, None] >= 0,
    "by entry": torch.tensor([241, 7])[:, None, None, None] > KEY,
    "by query": QUERY % 100 > 50,
    "transposed": (QUERY - KEY > 100).T,
}


@pytest.mark.parametrize("hidden", [-inf, torch.finfo(torch.float32).min, False])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_sparse_masks(hidden, pattern):
    seen = PATTERNS[pattern]
    mask = seen if hidden is False else torch.where(seen, 0.0, hidden)
    assert_operator(ATTENTION, *randn(3, 2, 3, 500, 8), attn_mask=mask)


def test_the_lowest_float_does_not_hide_a_key_from_scores_of_minus_infinity():
    q, k, v = torch.ones(1, 40, 1), randn(1, 300, 1), randn(1, 300, 8)
    k[:, :10] = -inf
    mask = torch.where(torch.arange(300) < 10, 0.0, torch.finfo(torch.float32).min).expand(40, -1)
    torch.testing.assert_close(attention(q, k, v, mask), v[:, 10:].mean(1, keepdim=True).expand(-1, 40, -1))


@pytest.mark.parametrize("pattern", ["documents", "sinks and window", "by query"])
def test_skipped_keys_change_no_bit_on_any_threads(pattern):
    mask = torch.where(PATTERNS[pattern], 0.0, torch.finfo(torch.float32).min)
    operands, results = randn(3, 1, 500, 16), []
    for threads in 1, 2, 40:
        torch.set_num_threads(threads)
        results.append(both_ways(attention, operands, {"attn_mask": mask}))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_one_key_gives_exactly_zero_gradients():
    _, dq, dk, _ = both_ways(attention, (randn(2, 5, 24), randn(2, 1, 24), randn(2, 1, 24)))
    assert not dq.any()
    assert not dk.any()


def test_nan_stays_in_its_row():
    q, k, v = randn(3, 1, 40, 8)
    q[0, 3, 0] = nan
    assert attention(q, k, v).isnan().all(-1).nonzero().tolist() == [[0, 3]]


def test_joining_the_heads_needs_no_copy():
    q, k, v = randn(2, 10, 3, 4, 8).permute(2, 0, 3, 1, 4)
    assert all(t.transpose(1, 2).is_contiguous() for t in both_ways(attention, (q, k, v)))


@pytest.mark.parametrize("causal", [False, True])
def test_dropout_uses_one_mask_both_ways(causal):
    q, k, v = randn(2, 3, 260, 8), randn(2, 3, 260, 8), torch.eye(260).expand(2, 3, -1, -1)
    got = both_ways(attention, (q, k, v), {"dropout_p": 0.25, "is_causal": causal})
    kept, seen = got[0] != 0, torch.ones(260, 260, dtype=torch.bool).tril(0 if causal else 260)
    assert kept[..., seen].float().mean().item() == pytest.approx(0.75, abs=0.005)
    assert (kept & kept.roll(1, 1))[..., seen].float().mean().item() == pytest.approx(0.75**2, abs=0.005)

    def formula(q, k, v):
        return ((q @ k.mT / 8**0.5).masked_fill(~seen, -inf).softmax(-1) * kept / 0.75) @ v

    for results in zip(
        got, both_ways(formula, (q, k, v)), both_ways(formula, [t.double() for t in (q, k, v)]), strict=True
    ):
        assert_near(*results)
