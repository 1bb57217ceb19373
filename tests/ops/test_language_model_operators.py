"""The operators that language models add, and the short cuts that their products take."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from imbrex import functional
from imbrex._ops import activation, rotary
from reference import assert_operator, assert_same_function, both_ways, native
from strategies import batches, broadcasting_to, positive, ragged, tensors
from torch import inf, nan, randn


@given(st.data(), batches, ragged, st.integers(2, 300), st.booleans(), st.sampled_from([1e-6, 0.1]))
def test_rms_norm(data, batch, rows, columns, has_weight, eps):
    x, upstream = (data.draw(tensors((*batch, rows, columns), expanded=False)) for _ in range(2))
    weight = data.draw(tensors((columns,))) if has_weight else None
    assert_operator("rms_norm", x, (columns,), weight, eps=eps, upstream=upstream)


@given(st.data(), batches, ragged)
def test_silu(data, batch, columns):
    x, upstream = (data.draw(tensors((*batch, columns))) for _ in range(2))
    assert_operator("silu", 4 * x, upstream=upstream)


@given(st.data(), batches, ragged, st.sampled_from(list(activation.ACTIVATIONS)))
def test_gates(data, batch, columns, function):
    x, gain, upstream = (data.draw(tensors((*batch, columns))) for _ in range(3))
    assert_same_function(activation.activate, activation.stock_activate, [x, gain, function], upstream=upstream)


@given(st.data(), batches, ragged, st.integers(1, 40))
def test_rotary(data, batch, tokens, half):
    x = data.draw(tensors((*batch, tokens, 2 * half)))
    cos, sin = (data.draw(tensors((*data.draw(broadcasting_to(x.shape[:-1])), 2 * half))) for _ in range(2))

    def formula(x):
        return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin

    assert_same_function(lambda x: rotary.rotary(x, cos, sin, False), formula, [x])


@given(st.data(), batches, ragged, positive, positive, st.sampled_from([None, 0, -1]))
def test_embedding(data, batch, tokens, words, size, padding_idx):
    torch.manual_seed(tokens)
    ids = torch.randint(words, (tokens, *batch)).movedim(0, -1)
    weight, upstream = (data.draw(tensors(shape)) for shape in [(words, size), (*ids.shape, size)])
    assert_operator("embedding", ids, weight, padding_idx=padding_idx, upstream=upstream)


def test_an_embeddings_gradient_reuses_its_memory_and_keeps_nothing_of_the_last_step():
    weight, addresses = randn(70_000, 256, requires_grad=True), set()
    for word in range(3):
        weight.grad = None
        functional.embedding(torch.tensor([word]), weight).sum().backward()
        assert weight.grad.any(1).nonzero().tolist() == [[word]]
        addresses.add(weight.grad.data_ptr())
    assert len(addresses) == 1


@given(st.data(), batches, ragged, st.sampled_from([0.1, 0.5, 1.0]))
def test_dropout_has_one_mask_both_ways_whatever_the_strides(data, batch, columns, p):
    x, upstream = (data.draw(tensors((*batch, columns))) for _ in range(2))
    torch.manual_seed(1)
    factors = functional.dropout(torch.ones(x.shape), p)
    torch.manual_seed(1)
    with native("dropout"):
        got = both_ways(functional.dropout, [x, p], upstream=upstream)
    torch.testing.assert_close(got, [x * factors, upstream * factors], rtol=0, atol=0)


def test_dropouts_masks_are_fair_and_independent():
    first, second = (functional.dropout(torch.ones(1000, 1000), 0.3) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert first.mean().item() == pytest.approx(1, abs=0.003)
    for other in second, first.roll(1, 0), first.roll(1, 1), first.t():
        assert (first * other).mean().item() == pytest.approx(1, abs=0.005)


def stock_linear_cross_entropy(x, weight, bias, target, class_weight, **options):
    losses = F.cross_entropy(F.linear(x, weight, bias).flatten(0, -2), target.flatten(), class_weight, **options)
    return losses.view(target.shape) if losses.dim() else losses


def our_linear_cross_entropy(x, weight, bias, target, class_weight, **options):
    return functional.linear_cross_entropy(x, weight, target, bias=bias, class_weight=class_weight, **options)


@given(st.data(), batches, ragged, positive, st.sampled_from(["none", "mean", "sum"]), st.sampled_from([0.0, 0.2]))
def test_linear_cross_entropy(data, batch, rows, classes, reduction, smoothing):
    torch.manual_seed(rows)
    x, weight, bias = (data.draw(tensors(shape)) for shape in [(*batch, rows, 9), (classes, 9), (classes,)])
    target = torch.randint(classes, x.shape[:-1])
    target[torch.rand(target.shape) < data.draw(st.sampled_from([0, 0.05, 0.6]))] = -100
    options = {"target": target, "reduction": reduction, "label_smoothing": smoothing}
    options["class_weight"] = torch.rand(classes) + 0.1 if data.draw(st.booleans()) else None
    args = [x, weight, bias if data.draw(st.booleans()) else None]
    with native("linear_cross_entropy"):
        assert_same_function(our_linear_cross_entropy, stock_linear_cross_entropy, args, options)


def test_linear_cross_entropy_over_several_chunks_never_reads_an_ignored_row():
    x, weight, bias, target = randn(2000, 8), randn(50, 8), randn(50), torch.randint(50, (2000,))
    target[::7] = -100
    options = {"target": target, "class_weight": None}
    assert_same_function(our_linear_cross_entropy, stock_linear_cross_entropy, [x, weight, bias], options)
    expected = both_ways(our_linear_cross_entropy, [x, weight, bias], options)
    x[::7] = nan
    torch.testing.assert_close(both_ways(our_linear_cross_entropy, [x, weight, bias], options), expected)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 3001, 770), (7, 130, 1100), (16, 1030, 65), (900, 8, 300), (900, 300, 4)]
)
@pytest.mark.parametrize("by_columns", [False, True])
def test_skinny_products(m, n, k, by_columns):
    assert_operator("linear", randn(m, k), randn(k, n).t() if by_columns else randn(n, k), randn(n))


@pytest.mark.parametrize("zero_share", [0.02, 0.6, 1.0])
def test_rows_without_a_gradient_are_skipped(zero_share):
    x, weight, bias, upstream = randn(3, 90, 40), randn(50, 40), randn(50), randn(3, 90, 50)
    zero = torch.rand(3, 90) < zero_share
    upstream[zero] = 0
    upstream[0, 0, 1:] = 0  # one element keeps a row
    zero[0, 0] = False
    assert_operator("linear", x, weight, bias, upstream=upstream)
    expected = both_ways(functional.linear, [x, weight, bias], upstream=upstream)[1:]
    x[zero] = inf
    torch.testing.assert_close(both_ways(functional.linear, [x, weight, bias], upstream=upstream)[1:], expected)


def test_a_gradient_of_nan_is_not_skipped():
    upstream = torch.zeros(40, 5)
    upstream[7, 3] = nan
    assert_operator("linear", randn(40, 6), randn(5, 6), upstream=upstream)
