"""Gives a small model whose blocks can skip padding, and compares its calls with those of one that skips none."""

from functools import partial

import imbrex
import torch
import torch.nn.functional as F
from torch import nn, randn

REAL = torch.arange(17) < torch.tensor([[17], [9], [3]])
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x, real):
        return self.norm(x + F.dropout(self.layer(F.scaled_dot_product_attention(x, x, x, real[:, None])), 0.2))


class Model(nn.Module):
    """`head(model, hidden, real)` follows the blocks, which `call_block` calls."""

    def __init__(self):
        super().__init__()
        self.blocks, self.out = nn.ModuleList([Block(), Block()]), nn.Linear(8, 5)

    def forward(self, x, real, head, call_block=lambda block, *args: block(*args)):
        for block in self.blocks:
            x = call_block(block, x, real)
        return head(self, x, real)


def forget_calls(models):
    """Forgets earlier tests' calls, enough of which would have a model traced whole."""
    for model in models:
        state = vars(model)["_imbrex_options"].model
        state.habits, state.readiness = {}, None


def results_and_gradients(model, *args):
    torch.manual_seed(1)
    x = randn(3, 17, 8, requires_grad=True)
    model.zero_grad()
    result = model(x, *args)
    result.sin().sum().backward()
    return result, x.grad, [parameter.grad for parameter in model.parameters()], torch.get_rng_state()


def skips(pair, *args):
    """Asserts that one call is right, and returns whether it skipped rows for good."""
    expected = results_and_gradients(pair[0], *args)
    with imbrex.profile() as profile:
        close(results_and_gradients(pair[1], *args), expected)
    return bool(profile.native["skip_padding"]) and "padding was computed" not in str(profile)


def first_position(model, hidden, real):
    return F.dropout(model.out(hidden[:, 0]).relu_(), 0.2)
