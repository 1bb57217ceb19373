"""A block that skips padding runs its attention on the packed rows, wherever its graph and its mask allow."""

import copy
from functools import partial

import imbrex
import models
import pytest
import torch
import torch.nn.functional as F
from imbrex._padding import packed_heads
from reference import assert_model, gradients
from torch import nn, randn

skipping = partial(imbrex.optimize, skip_padding=True)

TOKEN = torch.arange(17)
RIGHT = torch.tensor([[17], [9], [3]]) > TOKEN
BOTH_SIDES = (torch.tensor([[0], [8], [2]]) <= TOKEN) & (torch.tensor([[17], [17], [6]]) > TOKEN)
HOLES = RIGHT & (TOKEN != 1)


@pytest.fixture
def rows_seen(monkeypatch):
    """Notes the number of rows of each packed attention that runs, or that is recorded for a plan."""
    seen, attend = [], packed_heads.try_packed_attention

    def noting(places, query, *args, **options):
        seen.append(query.shape[2])
        return attend(places, query, *args, **options)

    monkeypatch.setattr(packed_heads, "try_packed_attention", noting)
    return seen


@pytest.mark.parametrize("build", [models.bert, models.gpt2, models.llama])
def test_only_a_blocks_ends_are_gathered(build, rows_seen):
    model, batch = build()
    profile = assert_model(model, batch, "skip_padding", prepare=skipping)
    ends, tables = 4, 2 * (build is models.llama)  # Each pass packs and unpacks once.
    assert rows_seen
    assert profile.native["skip_padding"] <= 2 * (ends + tables)


class Block(nn.Module):
    """It has one fused projection, and a norm for each query."""

    def __init__(self, computes_value):
        super().__init__()
        self.qkv, self.out, self.norm = nn.Linear(8, 24), nn.Linear(8, 8), nn.LayerNorm(4)
        self.computes_value = computes_value

    def forward(self, x, real):
        q, k, v = self.qkv(x).reshape(*x.shape[:2], 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        v = v.tanh() if self.computes_value else v
        mixed = F.scaled_dot_product_attention(self.norm(q) * 2, k, v, real[:, None, None], dropout_p=0.2)
        return x + self.out(mixed.transpose(1, 2).flatten(2)) + k.transpose(1, 2).flatten(2)


def in_turn(blocks, x, real):
    return blocks[1](blocks[0](x, real), real)


def assert_like_padded(model, masks):
    def loss(model):
        torch.manual_seed(1)
        return model(x, real)[real].sin().sum()

    x, whole, packed = randn(3, 17, 8), imbrex.optimize(copy.deepcopy(model), compile=False), skipping(model)
    for real in masks:  # noqa: B007
        with imbrex.profile() as profile:
            torch.testing.assert_close(gradients(packed, loss), gradients(whole, loss), rtol=1e-4, atol=1e-4)
        assert profile.native["skip_padding"]


def blocks(computes_value=False):
    return models.Formula(in_turn, nn.ModuleList(Block(computes_value) for _ in range(2)))


def test_any_padding_with_keys_that_are_used_again(rows_seen):
    assert_like_padded(blocks(), [RIGHT, BOTH_SIDES, HOLES, RIGHT.flip(1)])
    assert rows_seen


def test_computed_values_are_unpacked(rows_seen):
    assert_like_padded(blocks(computes_value=True), [BOTH_SIDES])
    assert not rows_seen


def test_an_attention_that_imbrex_declines_is_unpacked(monkeypatch):
    monkeypatch.setattr(packed_heads, "try_packed_attention", lambda *_, **__: "it is not ours")
    assert_like_padded(blocks(), [BOTH_SIDES])
