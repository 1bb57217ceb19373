"""Tensors of more than 2^31 elements, compared at both ends with stock in float64. It needs 20 GB of memory."""

import imbrex
import pytest
import torch
import torch.nn.functional as F
from imbrex import functional
from torch.testing import assert_close

COLUMNS = 1024
ROWS = (1 << 31) // COLUMNS + 64
ENDS = torch.cat([torch.arange(32), torch.arange(ROWS - 96, ROWS)])
WEIGHT = torch.linspace(-1, 1, 8 * COLUMNS).cos().view(8, COLUMNS).bfloat16()


@pytest.fixture(scope="module")
def x():
    torch.manual_seed(0)
    tensor = torch.zeros(ROWS, COLUMNS, dtype=torch.bfloat16)
    tensor[ENDS] = torch.randn(len(ENDS), COLUMNS).bfloat16()
    return tensor


@pytest.fixture(autouse=True)
def _natively():
    with imbrex.profile() as profile:
        yield
    imbrex.empty_cache()
    assert profile.native
    assert not profile.fallback


def assert_near(actual, expected):
    assert_close(actual.double(), expected, rtol=0.02, atol=0.02 * expected.abs().mean().item())


@pytest.mark.parametrize(
    "formula",
    [
        lambda on, x: on.gelu(x),
        lambda on, x: on.softmax(x, -1),
        lambda on, x: on.layer_norm(x, [COLUMNS]),
        lambda on, x: on.linear(x, WEIGHT.to(x.dtype)),
        lambda on, x: on.cross_entropy(x, torch.full([len(x)], 5), reduction="none"),
    ],
    ids=["gelu", "softmax", "layer_norm", "linear", "cross_entropy"],
)
def test_row_by_row_both_ways(x, formula):
    inputs = x.detach().requires_grad_(), x[ENDS].double().requires_grad_()
    y, expected = formula(functional, inputs[0]), formula(F, inputs[1])
    assert_near(y.detach()[ENDS], expected.detach())
    dx = torch.autograd.grad(y, inputs[0], y.detach())[0]
    assert_near(dx[ENDS], torch.autograd.grad(expected, inputs[1], y.detach()[ENDS].double())[0])


def test_across_rows(x):
    ends = x[ENDS].double()
    assert_near(functional.sum(x, 0), ends.sum(0))
    assert_near(functional.sum(x), ends.sum())
    assert_near(functional.matmul(x[:, :8].t(), x), ends[:, :8].t() @ ends)
    assert_near(functional.add(x.t(), 1).t()[ENDS], ends + 1)
    assert torch.equal(functional.embedding(ENDS, x), x[ENDS])


def test_one_row(x):
    y = functional.dropout(x.view(-1), 0.5).view_as(x)[ENDS]
    assert torch.equal(y, 2 * x[ENDS] * (y != 0))
    assert 0.48 < (y[-64:] != 0).float().mean() < 0.52
    assert not torch.equal(y[:32] != 0, y[-64:-32] != 0)  # which lie 2^31 apart


def test_attention_over_heads(x):
    heads, ends = x.view(-1, 32, COLUMNS)[..., :16], x[ENDS].double().view(-1, 32, COLUMNS)[..., :16]
    actual = functional.scaled_dot_product_attention(heads, heads, heads).flatten(0, 1)[ENDS]
    assert_near(actual, F.scaled_dot_product_attention(ends, ends, ends).flatten(0, 1))
