"""The gated delta rule, and the short convolution that comes before it."""

from functools import partial

import imbrex
import models
import pytest
import strategies
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from imbrex.functional import causal_conv1d, gated_delta_rule
from reference import assert_model, assert_same_function, native
from torch import nn, randn
from transformers.models.qwen3_next import modeling_qwen3_next as qwen


def by_matrices(q, k, v, g, beta, state):
    """As the paper has it: S = exp(g) (I - beta k k^T) S + beta k v^T."""
    q, k = (t.repeat_interleave(v.shape[2] // t.shape[2], 2) for t in (q, k))
    q, k = (t / (t.square().sum(-1, keepdim=True) + 1e-6).sqrt() for t in (q, k))
    state, outs = v.new_zeros(len(k), *k.shape[2:], v.shape[3]) if state is None else state, []
    for t in range(q.shape[1]):
        key, b = k[:, t, :, :, None], beta[:, t, :, None, None]
        state = g[:, t, :, None, None].exp() * (state - b * key @ (key.mT @ state)) + b * key @ v[:, t, :, None]
        outs.append(q[:, t, :, None] @ state / q.shape[-1] ** 0.5)
    return torch.cat([torch.stack(outs, 1).flatten(), state.flatten()])


def ours(*problem):
    options = {"initial_state": problem[5], "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return torch.cat([t.flatten() for t in gated_delta_rule(*problem[:5], **options)])


sizes = st.sampled_from([2, 7, 16, 33, 64])


@given(st.data(), st.integers(1, 2), st.integers(1, 20), st.integers(1, 2), st.integers(1, 2), sizes, sizes)
def test_the_delta_rule(data, batch, length, heads, group, key_size, value_size):
    tokens = batch, length, heads * group
    q, k = (data.draw(strategies.tensors((batch, length, heads, key_size), expanded=False)) for _ in range(2))
    v, g, beta = data.draw(strategies.tensors((*tokens, value_size))), -torch.rand(tokens), torch.rand(tokens)
    state = randn(batch, heads * group, key_size, value_size) if data.draw(st.booleans()) else None
    with native("gated_delta_rule"):
        assert_same_function(ours, by_matrices, (q, k, v, g, beta, state), scale=(length * value_size) ** 0.5)


def test_a_long_sequence_with_slow_and_fast_gates():
    g = -torch.rand(1, 1100, 2) * torch.tensor([0.01, 5.0])
    problem = *randn(3, 1, 1100, 2, 16), g, torch.rand(1, 1100, 2), None
    assert_same_function(ours, by_matrices, problem, scale=300)


def test_float64_goes_to_stock():
    problem = *randn(3, 1, 5, 2, 4).double(), *torch.rand(2, 1, 5, 2).double(), None
    with imbrex.profile() as profile:
        torch.testing.assert_close(ours(*problem), by_matrices(*problem))
    assert profile.fallback["gated_delta_rule"] == 1


def test_a_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"beta must have shape \[1, 5, 2\]"):
        gated_delta_rule(*randn(3, 1, 5, 2, 4), randn(1, 5, 2), randn(1, 2, 5))


@given(st.data(), strategies.small, strategies.positive, st.integers(1, 40), st.integers(1, 9), st.booleans())
def test_the_causal_convolution(data, batch, channels, length, taps, has_bias):
    def stock(x, weight, bias):
        return F.silu(F.conv1d(x, weight[:, None], bias, padding=taps - 1, groups=channels)[..., :length])

    x, weight = (data.draw(strategies.tensors(shape)) for shape in ((batch, channels, length), (channels, taps)))
    with native("depthwise_conv1d"):
        args = x, weight, randn(channels) if has_bias else None
        assert_same_function(partial(causal_conv1d, activation="silu"), stock, args, scale=(batch * length) ** 0.5)


@pytest.mark.parametrize("padding", [0, 1, 3])
def test_optimize_takes_short_depthwise_convolutions(padding):
    model = nn.Conv1d(6, 6, 4, padding=padding, groups=6)
    assert_model(model, {"input": randn(2, 6, 9)}, "depthwise_conv1d", loss=lambda out: out.view(-1).sin().sum())


def test_it_stands_in_for_a_models_own(monkeypatch):
    heads = {f"linear_num_{kind}_heads": count for kind, count in (("key", 2), ("value", 4))}
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "num_experts": 0, "vocab_size": models.WORDS}
    model = transformers.Qwen3NextForCausalLM(transformers.Qwen3NextConfig(**models.SIZES, **heads, **sizes))
    batch = models.padded_text() | {"use_cache": False}
    expected = torch.autograd.grad(model(**batch).loss, list(model.parameters()))
    monkeypatch.setattr(qwen, "torch_chunk_gated_delta_rule", gated_delta_rule)
    with native("gated_delta_rule", "depthwise_conv1d"):
        got = torch.autograd.grad(imbrex.optimize(model)(**batch).loss, list(model.parameters()))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-5)
