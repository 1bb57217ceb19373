"""Linear layers on the few rows of decoding, in float and in bytes, against float64."""

import itertools
from contextlib import contextmanager

import imbrex
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from imbrex._graph.rules import replacements
from imbrex._ops.frozen_layers import Layer, flattened
from imbrex._ops.quantized_format import stock_dequantize, to_blocks
from imbrex._runtime.native import native
from reference import assert_near
from torch import bfloat16, float16, float32, randn

pytestmark = pytest.mark.skipif(imbrex.target() not in ("avx2", "avx512", "generic", "neon"), reason="needs a CPU")

ERROR = 1.2e-2  # of int8, on Gaussian operands
FORMS = ["by outputs", "by inputs", 8, 4]
_periods = itertools.count(1 << 40)


@contextmanager
def period():
    before = native.set_weight_period(next(_periods))
    try:
        yield
    finally:
        native.set_weight_period(before)


def stored(weight, form):
    return to_blocks(weight, form) if form in (4, 8) else weight.T.contiguous().T if form == "by inputs" else weight


def values_of(weight, x):
    return stock_dequantize(weight, x.shape[-1]) if weight.dtype == torch.uint8 else weight


def products(x, *layers, precision="int8"):
    with imbrex.precision(precision):
        return replacements.frozen_projections(x, x.dtype, *flattened(layers))


def linear(x, weight, bias=None, precision="int8"):
    return products(x, Layer(weight, bias), precision=precision)[0]


def exact(x, weight, bias=None):
    return F.linear(x.double(), values_of(weight, x).double(), None if bias is None else bias.double())


def error(got, wanted, dim=None):
    return ((got - wanted).norm(dim=dim) / wanted.norm(dim=dim)).max().item()


@settings(max_examples=30)
@given(
    st.integers(1, 16),
    st.integers(1, 2200),
    st.integers(1, 90),
    st.sampled_from(FORMS),
    st.sampled_from([float32, bfloat16, float16]),
)
def test_without_int8_it_is_exact_to_rounding(rows, inputs, outputs, form, dtype):
    x, bias = randn(rows, inputs).to(dtype), randn(outputs).to(dtype)
    weight = stored(randn(outputs, inputs).to(dtype), form)
    stock = F.linear(x.float(), values_of(weight, x).float(), bias.float()).to(dtype)
    assert_near(linear(x, weight, bias, "highest"), stock, exact(x, weight, bias), inputs**0.5)


@pytest.mark.usefixtures("default_routing")
@settings(max_examples=25)
@given(st.integers(1, 16) | st.integers(17, 80), st.integers(64, 500), st.integers(128, 700), st.sampled_from(FORMS))
def test_int8_has_one_result_whatever_is_kept_and_on_any_threads(rows, inputs, outputs, form):
    x, weight, bias = randn(rows, inputs), stored(randn(outputs, inputs), form), randn(outputs)
    first = linear(x, weight, bias)
    assert error(first, exact(x, weight, bias)) < ERROR
    with period():
        for threads in 1, 5, 3:
            torch.set_num_threads(threads)
            assert torch.equal(linear(x, weight, bias), first)


@pytest.mark.usefixtures("default_routing")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("rows", "outputs"), [(19, 136), (38, 144), (37, 139)])
def test_rows_in_tiles_have_the_bits_of_few_rows(rows, outputs, form):
    x, weight = randn(rows, 200), stored(randn(outputs, 200), form)
    with period():
        for _ in range(3):
            assert torch.equal(linear(x, weight), torch.cat([linear(part, weight) for part in x.chunk(3)]))


@pytest.mark.usefixtures("default_routing")
@pytest.mark.parametrize("form", ["by outputs", 4])
def test_many_rows_are_shared_among_the_threads_in_any_way(form):
    x, weight, results = randn(601, 96), stored(randn(600, 96), form), []
    for threads in 1, 2, 3, 5:
        torch.set_num_threads(threads)
        results.append(linear(x, weight))
    assert error(results[0], exact(x, weight)) < ERROR
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.usefixtures("default_routing")
@pytest.mark.parametrize("rows", [1, 8, 30])
@pytest.mark.parametrize("precision", ["highest", "int8"])
def test_layers_that_share_an_input_keep_their_bits(rows, precision):
    x = randn(rows, 100)
    layers = [
        Layer(stored(randn(130 + 7 * i, 100), form), randn(130 + 7 * i)) for i, form in enumerate([*FORMS[:2], 4])
    ]
    alone = [linear(x, layer.weight, layer.bias, precision) for layer in layers]
    for size in 0, 1:
        adapted = [
            layer._replace(down=randn(4, 100), up=size * randn(len(layer.bias), 4), scale=0.5) for layer in layers
        ]
        for got, plain, layer in zip(products(x, *adapted, precision=precision), alone, adapted, strict=True):
            wanted = plain + 0.5 * x @ layer.down.T @ layer.up.T
            torch.testing.assert_close(got, wanted, rtol=0, atol=size * 1e-4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30, 1e-30])
def test_an_extreme_row_is_computed_in_float_and_spoils_no_other(form, value):
    x, weight = randn(4, 96), stored(randn(70, 96), form)
    usual = linear(x, weight)
    x[2] *= value if value == 1e-30 else 1
    x[2, 40] = value
    got = linear(x, weight)
    assert torch.equal(got[[0, 1, 3]], usual[[0, 1, 3]])
    torch.testing.assert_close(got[2], linear(x, weight, precision="highest")[2], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30, 1e-30])
def test_an_extreme_output_is_computed_in_float_also_when_it_is_kept(value):
    x, weight = randn(3, 96), randn(70, 96)
    weight[9] *= value if value == 1e-30 else 1
    weight[9, 40] = value
    wanted, others = linear(x, weight, precision="highest"), torch.arange(70) != 9
    with period():
        for _ in range(3):
            got = linear(x, weight)
            torch.testing.assert_close(got[:, 9], wanted[:, 9], rtol=0, atol=0, equal_nan=True)
            assert error(got[:, others], wanted[:, others]) < ERROR


def test_zeros_stay_zeros():
    assert not linear(torch.zeros(2, 96), randn(70, 96)).any()
    assert not linear(randn(2, 96), torch.zeros(2100, 96)).any()


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("form", FORMS[:2])
def test_huge_features_that_shift_all_logits_alike_cost_them_no_digits(rows, form):
    x, weight = randn(rows, 100), randn(2100, 100) + 3 * randn(100)
    x[:, 7], weight[:, 7] = 100, 2 + randn(2100) / 16
    weight = stored(weight, form)
    got, wanted = linear(x, weight), exact(x, weight)
    assert error(got - got.mean(1, keepdim=True), wanted - wanted.mean(1, keepdim=True), dim=1) < ERROR
    with period():
        assert all(torch.equal(linear(x, weight), got) for _ in range(3))


@pytest.mark.parametrize("rows", [1, 200])
def test_a_period_sees_a_dense_write_at_once_and_any_other_when_it_ends(rows):
    x, weight = randn(rows, 128), randn(128, 128)

    def is_current():
        return all(torch.equal(linear(x, weight), linear(x, weight.clone())) for _ in range(3))

    imbrex.empty_cache()
    with period():
        assert is_current()
        assert native.resident_statistics().bytes > 0
        weight.data.add_(randn(128, 128), alpha=1e-2)
        assert is_current()
    weight.data[0, 0] += 1
    with period():
        assert is_current()
