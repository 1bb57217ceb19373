import imbrex
import models
import pytest
import torch
from imbrex.functional import flex_attention
from marks import slow_but
from reference import assert_near, assert_same_function, both_ways, gradients, native
from torch import inf, randn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask
from torch.nn.attention.flex_attention import flex_attention as stock_flex_attention

BATCH, HEADS, QUERIES, KEYS = 2, 4, 150, 270
PLACE = torch.meshgrid(*map(torch.arange, (BATCH, HEADS, QUERIES, KEYS)), indexing="ij")
SLOPES, LENGTHS = torch.tensor([0.5, 0.1, 0.02, 0.004]), torch.tensor([270, 31])
TABLE = torch.arange(HEADS * (QUERIES + KEYS)).view(HEADS, -1).sin()


def operands(key_heads=HEADS):
    return randn(BATCH, HEADS, QUERIES, 16), randn(BATCH, key_heads, KEYS, 16), randn(BATCH, key_heads, KEYS, 8)


def scores_of(q, k, score_mod=None, mask_mod=None):
    scores = q @ k.repeat_interleave(HEADS // k.shape[1], 1).mT / 4
    scores = score_mod(scores, *PLACE) if score_mod else scores
    return scores.masked_fill(~mask_mod(*PLACE), -inf) if mask_mod else scores


def formula(q, k, v, score_mod=None, mask_mod=None):
    scores = scores_of(q, k, score_mod, mask_mod)
    blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0) @ v.repeat_interleave(HEADS // v.shape[1], 1)


def assert_flex(score_mod=None, mask_mod=None, blocks=None, key_heads=HEADS):
    blocks = blocks or (mask_mod and create_block_mask(mask_mod, BATCH, HEADS, QUERIES, KEYS, "cpu", BLOCK_SIZE=64))
    assert_same_function(
        lambda *qkv: flex_attention(*qkv, score_mod, blocks, enable_gqa=key_heads < HEADS),
        lambda *qkv: formula(*qkv, score_mod, mask_mod),
        operands(key_heads),
    )


MASKS = {
    "causal": lambda b, h, q, k: q >= k,
    "padding": lambda b, h, q, k: k < LENGTHS[b],
    "a window for each head": lambda b, h, q, k: (q - k).abs() < 9 + 60 * h,
    "blind queries": lambda b, h, q, k: q > 70,
    "whole blocks": lambda b, h, q, k: k < 128,
}


@pytest.mark.parametrize("mask", MASKS)
def test_block_masks(mask):
    with native("flex_attention"):
        assert_flex(mask_mod=MASKS[mask], key_heads=2)


def test_a_block_that_is_not_listed_is_hidden():
    counts, indices = torch.ones(1, 1, 3, dtype=torch.int32), torch.tensor([2, 1, 0, 3, 4], dtype=torch.int32)
    blocks = BlockMask.from_kv_blocks(counts, indices.repeat(1, 1, 3, 1), BLOCK_SIZE=64, seq_lengths=(QUERIES, KEYS))
    assert_flex(mask_mod=lambda b, h, q, k: k // 64 == 2, blocks=blocks)


SCORE_MODS = {
    "soft cap and alibi": lambda s, b, h, q, k: 2 * torch.tanh(s / 2) - SLOPES[h] * (q - k).abs(),
    "conditions": lambda s, b, h, q, k: torch.where((q >= k) | ~(h < 2), s * torch.exp2(-(h + 1) / 4), -inf) + (k == 3),
    "a table of distances": lambda s, b, h, q, k: s + TABLE[h, q - k + KEYS],
    "by batch entry": lambda s, b, h, q, k: torch.where(k < LENGTHS[b], s - q * k % 3, -inf),
}


@pytest.mark.parametrize("name", slow_but(["soft cap and alibi"], SCORE_MODS))
def test_score_mods_run_on_the_kernel(name):
    with native("flex_attention"):
        assert_flex(SCORE_MODS[name])
        assert_flex(SCORE_MODS[name], MASKS["causal"], key_heads=1)


@pytest.mark.slow
def test_constants_may_change_between_calls():
    slopes = SLOPES.clone()
    for cap in 2, 5:
        slopes.mul_(0.5 if cap == 5 else 1)
        with native("flex_attention"):
            assert_flex(lambda s, b, h, q, k, cap=cap: cap * torch.tanh(s / cap) - slopes[h] * (q - k).abs())


def without_gradient(score, *_):
    with torch.no_grad():
        square = score * score
    return score - square


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, q, k: s * TABLE[h, k],
        lambda s, b, h, q, k: s + s.detach(),
        lambda s, b, h, q, k: s.cos(),
        without_gradient,
    ],
)
def test_other_score_mods_are_written_out_and_counted_as_fallbacks(score_mod):
    with imbrex.profile() as profile:
        assert_flex(score_mod, MASKS["blind queries"], key_heads=2)
    assert (profile.native["flex_attention"], profile.fallback["flex_attention"]) == (0, 1)


@pytest.mark.parametrize("combine", [torch.add, torch.mul])
def test_a_captured_tensor_gets_its_gradient(combine):
    blocks = create_block_mask(MASKS["causal"], None, None, QUERIES, KEYS, "cpu")

    def with_table(table):
        return lambda s, b, h, q, k: combine(s, table[h, q - k + KEYS])

    assert_same_function(
        lambda q, k, v, table: flex_attention(q, k, v, with_table(table), blocks),
        lambda q, k, v, table: formula(q, k, v, with_table(table), MASKS["causal"]),
        (*operands(), TABLE),
    )


@pytest.mark.parametrize("uses_result", [True, False])
def test_sinks_through_the_log_sum_exp(uses_result):
    def ours(q, k, v, sinks):
        out, lse = flex_attention(q, k, v, return_lse=True)
        return out * (lse - sinks).sigmoid()[..., None] if uses_result else lse

    def plain(q, k, v, sinks):
        scores = scores_of(q, k)
        with_sink = torch.cat([scores, sinks[..., None].expand(BATCH, -1, QUERIES, 1)], -1)
        return with_sink.softmax(-1)[..., :-1] @ v if uses_result else scores.logsumexp(-1)

    with native("flex_attention"):
        assert_same_function(ours, plain, (*operands(), randn(HEADS, 1) + 5))


def test_auxiliary_results():
    q, k, v = operands()
    aux = flex_attention(q, k, v, return_aux=AuxRequest(max_scores=True))[1]
    assert aux.lse is None
    torch.testing.assert_close(aux.max_scores, scores_of(q, k).amax(-1))


def test_inside_an_optimised_module_with_checkpointing():
    score_mod = SCORE_MODS["soft cap and alibi"]

    class Layer(torch.nn.Module):
        def forward(self, *qkv):
            return flex_attention(*qkv, score_mod)

    layer, qkv = imbrex.optimize(Layer()), operands()
    with native("flex_attention"):
        got = both_ways(lambda *args: torch.utils.checkpoint.checkpoint(layer, *args, use_reentrant=False), qkv)
    expected = (
        both_ways(formula, [t.to(dtype) for t in qkv], {"score_mod": score_mod}) for dtype in (None, torch.double)
    )
    for results in zip(got, *expected, strict=True):
        assert_near(*results)


def test_bad_arguments_are_named():
    q, k, v = operands(2)
    with pytest.raises(ValueError, match="enable_gqa"):
        flex_attention(q, k, v)
    with pytest.raises(ValueError, match="block_mask is for 9 queries"):
        flex_attention(q, k, v, None, create_block_mask(MASKS["causal"], None, None, 9, KEYS, "cpu"), enable_gqa=True)
    with pytest.raises(TypeError, match="must return a tensor"):
        flex_attention(q, k, v, lambda *_: 1.0, enable_gqa=True)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_optimize_takes_stocks_function(compiled):
    model, batch = models.llama()
    expected = gradients(model, lambda m: m(**batch).loss)
    model.set_attn_implementation("flex_attention")
    with native("flex_attention"):
        got = gradients(imbrex.optimize(model, compile=compiled), lambda m: m(**batch).loss)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


def test_elsewhere_stocks_function_stays_stocks():
    q = torch.randn(1, 2, 8, 16, requires_grad=True)
    imbrex.optimize(models.Formula(stock_flex_attention))(q, q, q).sum().backward()
    with imbrex.profile() as profile, pytest.raises(NotImplementedError, match="backward on CPU"):
        stock_flex_attention(q, q, q)
    assert not profile.native
