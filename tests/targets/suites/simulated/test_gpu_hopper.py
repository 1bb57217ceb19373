"""Hopper's own kernels, which take only 16-bit operands, over shapes, strides and masks."""

import imbrex
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from imbrex import functional
from reference import ATTENTION, as_double, both_ways, native
from strategies import broadcasting_to, tensors
from torch import inf, nan, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.skipif(imbrex.target() != "sim-sm90", reason="these are Hopper's")
halves = st.sampled_from([torch.bfloat16, torch.float16])
lengths = st.sampled_from([1, 2, 15, 63, 64, 65, 127, 128, 129, 200, 257])


def assert_within_rounding(name, *args, **options):
    """The floor is for gradients that are zero in theory, as with one key."""
    with native(name):
        ours = both_ways(getattr(functional, name), args, options)
    upstream = randn(ours[0].shape, generator=torch.Generator().manual_seed(5)).to(ours[0].dtype)
    with sdpa_kernel(SDPBackend.MATH):
        exact = both_ways(
            getattr(F, name), map(as_double, args), {k: as_double(v) for k, v in options.items()}, upstream
        )
    for got, want in zip(ours, exact, strict=True):
        assert (got - want).norm() <= torch.finfo(got.dtype).eps * (want.norm() + 0.3 * upstream.double().norm())


@settings(max_examples=40)
@given(st.data(), halves, st.sampled_from([64, 128]), lengths, lengths)
def test_attention(data, dtype, size, queries, keys):
    batch, heads, group = data.draw(st.sampled_from([(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2)]))
    query, key, value = (
        randn(batch, length, count, size, dtype=dtype).transpose(1, 2)
        for length, count in ((queries, heads * group), (keys, heads), (keys, heads))
    )
    kind = data.draw(st.sampled_from(["none", "causal", "boolean", "additive"]))
    mask = data.draw(broadcasting_to((*query.shape[:3], keys)).filter(lambda shape: len(shape) > 1).flatmap(tensors))
    mask = {"boolean": mask > -0.5, "additive": mask.to(dtype)}.get(kind)
    options = {
        "is_causal": kind == "causal",
        "enable_gqa": group > 1,
        "scale": data.draw(st.sampled_from([None, -0.1])),
    }
    assert_within_rounding(ATTENTION, query, key, value, attn_mask=mask, **options)


@pytest.mark.parametrize("hidden", [-inf, torch.finfo(torch.bfloat16).min, False])
def test_masks_that_hide_whole_steps_and_rows(hidden):
    seen = (torch.arange(270) > 140) & (torch.arange(70)[:, None] % 9 > 0)
    mask = seen if hidden is False else torch.where(seen, 0.0, hidden).bfloat16()
    assert_within_rounding(ATTENTION, randn(1, 70, 64).bfloat16(), *randn(2, 1, 270, 64).bfloat16(), attn_mask=mask)


@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize("factor", [30, 1e3, 1e6])
def test_large_scores(factor, is_deterministic):
    query, key, value = (randn(3, 1, 140, 128) * torch.tensor([factor, factor, 1])[:, None, None, None]).bfloat16()
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        ours = both_ways(functional.scaled_dot_product_attention, (query, key, value), {}, value)
    finally:
        torch.use_deterministic_algorithms(False)
    exact = both_ways(
        lambda q, k, v: (q @ k.mT / 128**0.5).softmax(-1) @ v, map(as_double, (query, key, value)), {}, value
    )
    for number in 0, 3:  # the other two cancel to nothing
        assert (ours[number] - exact[number]).norm() < 4e-3 * exact[number].norm()


def test_nan_stays_in_its_row():
    query, key, value = randn(3, 1, 140, 64).half()
    query[0, 3, 0] = nan
    out, dquery, *_ = both_ways(functional.scaled_dot_product_attention, (query, key, value))
    assert out.isnan().any(-1).nonzero().tolist() == dquery.isnan().any(-1).nonzero().tolist() == [[0, 3]]


@settings(max_examples=20)
@given(st.data(), halves, lengths, st.sampled_from([8, 72, 131, 264]), st.sampled_from([8, 75, 456]), st.booleans())
def test_linear(data, dtype, rows, outputs, inputs, has_bias):
    shapes = [(rows, inputs), (outputs, inputs), (outputs,)][: 2 + has_bias]
    assert_within_rounding("linear", *(data.draw(tensors(shape)).to(dtype) for shape in shapes))


def test_the_fused_loss_on_a_ragged_vocabulary():
    x, weight, target = randn(40, 64).bfloat16(), randn(1003, 64).bfloat16() / 8, torch.randint(1003, (40,))
    ours = both_ways(functional.linear_cross_entropy, (x, weight, target))
    exact = both_ways(lambda x, w, y: F.cross_entropy(x @ w.T, y), (x.double(), weight.double(), target))
    assert all((got - want).norm() < 0.01 * want.norm() for got, want in zip(ours, exact, strict=True))
