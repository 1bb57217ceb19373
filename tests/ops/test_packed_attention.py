"""Attention on packed rows gives each sequence what it gets in the padded batch."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from imbrex._ops.attention import try_packed_attention
from imbrex.functional import scaled_dot_product_attention as attention
from reference import assert_same_function, both_ways
from strategies import broadcasting_to
from torch import inf, randn


def real_tokens(length, spans):
    return torch.tensor([[first <= token < end for token in range(length)] for first, end in spans])


def places_of(real):
    return real.flatten().cumsum(0).view(real.shape).where(real, 0) - 1


def packed(real):
    return lambda *args, **options: try_packed_attention(places_of(real), *args, **options)


def padded(real, function=F.scaled_dot_product_attention):
    """Returns the same function of packed rows, by way of the padded batch."""

    def attend(q, k, v, mask=None, is_causal=False, **options):
        seen = real[:, None, None] & torch.ones(2 * real.shape[1:], dtype=torch.bool).tril(0 if is_causal else 999)
        if mask is not None:
            seen = seen & mask if mask.dtype == torch.bool else mask.where(seen, -inf)
        q, k, v = (x[0, :, places_of(real)].transpose(0, 1) for x in (q, k, v))
        return function(q, k, v, seen, **options).transpose(0, 1)[None, :, real]

    return attend


@given(st.data(), st.sampled_from([1, 9, 70, 260]), st.sampled_from([1, 3]), st.sampled_from([7, 32]))
def test_any_lengths_padding_and_masks(data, length, group, size):
    span = st.lists(st.integers(0, length), min_size=2, max_size=2).map(sorted)
    real = real_tokens(length, data.draw(st.lists(span, max_size=2)) + [(length // 3, length)] + [(0, 0)] * (size == 7))
    rows, heads = int(real.sum()), data.draw(st.sampled_from([1, 2]))
    q, k, v = (randn(1, rows, count, size).transpose(1, 2) for count in (heads * group, heads, heads))
    kind = data.draw(st.sampled_from(["none", "causal", "boolean", "additive"]))
    mask = randn(data.draw(broadcasting_to((len(real), heads * group, length, length)).filter(lambda s: len(s) > 1)))
    mask = {"boolean": mask > -0.5, "additive": mask}.get(kind)
    options, upstream = {"is_causal": kind == "causal", "enable_gqa": group > 1}, randn(q.shape)
    assert_same_function(packed(real), padded(real), (q, k, v, mask), options, upstream, upstream.norm())


REAL = real_tokens(40, [(0, 40), (13, 40), (0, 5), (7, 30)])


def seeded(function):
    def call(*args):
        torch.manual_seed(1)
        return function(*args, dropout_p=0.3)

    return call


def test_dropout_goes_by_the_padded_tensor():
    operands = randn(3, 1, 2, int(REAL.sum()), 8)
    got, expected = (both_ways(seeded(function), operands) for function in (packed(REAL), padded(REAL, attention)))
    torch.testing.assert_close(got, expected)


def test_second_derivatives():
    def derivatives(function):
        first = torch.autograd.grad(seeded(function)(*operands).sin().sum(), operands, create_graph=True)
        return *first, *torch.autograd.grad(sum(each.square().sum() for each in first), operands)

    operands = [randn(1, 2, int(REAL.sum()), 8, requires_grad=True) for _ in range(3)]
    torch.testing.assert_close(derivatives(packed(REAL)), derivatives(padded(REAL, attention)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ([[0, -1, 1, 2]], "no padding between two real tokens"),
        ([[1, 2], [0, -1]], "in order"),
        ([[0, 1], [2, 3]], "each of 3 rows, but has 4"),
        ([[0, -1], [1, -1]], "each of 3 rows, but has 2"),
        ([0, 1, 2], "places must be .batch, length."),
    ],
)
def test_places_are_checked(places, message):
    with pytest.raises(RuntimeError, match=message):
        try_packed_attention(torch.tensor(places), *randn(3, 1, 2, 3, 4))
