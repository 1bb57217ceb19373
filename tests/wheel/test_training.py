"""An installed imbrex trains as stock does. This folder needs no other file of the checkout."""

import copy

import imbrex
import pytest
import torch
import torch.nn.functional as F
from torch import nn

WIDTH, WORDS = 128, 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.heads = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.heads(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        return x + self.mlp(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def losses_of(model, ids):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    for _ in range(4):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("precision", "tolerance"), [("highest", 1e-4), ("int8", 2e-2)])
def test_a_small_model_follows_float64(precision, tolerance, monkeypatch):
    monkeypatch.setenv("IMBREX_FORCE", "1")  # Stock would otherwise keep so small a model.
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), Block(), nn.Linear(WIDTH, WORDS))
    ids = torch.randint(WORDS, (4, 32))
    expected = losses_of(copy.deepcopy(model).double(), ids)
    with imbrex.profile() as profile:
        losses = losses_of(imbrex.optimize(model, precision=precision, compile=False), ids)
    print(imbrex.target(), losses, profile, sep="\n")
    assert losses == pytest.approx(expected, rel=tolerance)
    assert losses[-1] < 0.7 * losses[0]
    assert profile.native["linear"] >= 16
    assert ("int8" in str(profile)) == (precision == "int8")
    assert imbrex.target() != "generic"


def test_an_error_of_the_library_reaches_python():
    with pytest.raises(IndexError):
        imbrex.functional.linear_cross_entropy(torch.ones(4, 8), torch.ones(5, 8), torch.tensor([0, 1, 2, 9]))
