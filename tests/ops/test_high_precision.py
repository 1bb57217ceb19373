"""At "high", each row and column of a large product is within twice TF32's error, whatever the operands hold."""

import imbrex
import models
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from imbrex import functional
from imbrex._cli.bench.timing import arithmetic_probe
from imbrex._runtime.precision import matmul_precision
from reference import both_ways, gradients, must_have_int16
from strategies import tensors
from torch import inf, nan, randn

HAS_INT16 = must_have_int16() or arithmetic_probe("high").amount
pytestmark = pytest.mark.skipif(not HAS_INT16, reason="int16 gains nothing on this CPU")

TF32_ERROR = 2.94e-4


def at_high(function, *args, **options):
    with matmul_precision("high"), imbrex.profile() as profile:
        return function(*args, **options), profile.guarded_share


def assert_within_bound(a, b, scatter=1.2):
    """TF32 errs by a share of each term, so its error follows the root of the sum of their squares."""
    got, share = at_high(functional.matmul, a, b)
    a, b = a.double(), b.double()
    error, tf32 = (got - a @ b).square(), TF32_ERROR**2 * (a.square() @ b.square())
    for dim in 0, 1:  # the bound is on the expected error, and a few hundred samples scatter about that
        assert (error.sum(dim).sqrt() <= 2 * scatter * tf32.sum(dim).sqrt()).all()
    return share


sizes = st.integers(181, 420)


@settings(max_examples=40)
@given(st.data(), sizes, sizes, st.integers(181, 1100))
def test_any_shape_and_strides(data, m, n, k):
    x, weight, bias, upstream = (data.draw(tensors(shape, expanded=False)) for shape in [(m, k), (n, k), (n,), (m, n)])
    got, _ = at_high(both_ways, functional.linear, [x, weight, bias], upstream=upstream)
    exact = both_ways(F.linear, [t.double() for t in (x, weight, bias)], upstream=upstream)
    for ours, expected, allowed in zip(got, exact, [0.6 * TF32_ERROR] * 3 + [1e-6], strict=True):
        assert (ours - expected).norm() <= allowed * expected.norm()


def with_outliers(rows, factor):
    x = randn(600, 900)
    x[rows, 5::300] *= factor
    return x


OPERANDS = {
    "gaussian": lambda: (randn(300, 900), randn(900, 400)),
    "small": lambda: (1e-15 * randn(300, 900), 1e-12 * randn(900, 400)),
    "large": lambda: (1e15 * randn(300, 900), 1e-15 * randn(900, 400)),
    "after gelu": lambda: (F.gelu(3 * randn(300, 900)), randn(900, 400)),
    "sparse": lambda: (randn(300, 900) * (torch.rand(300, 900) < 0.02), randn(900, 400)),
    "rows of many sizes": lambda: (randn(300, 900) * 10 ** (-9 * torch.rand(300, 1)), randn(900, 400)),
    "cancelling outliers": lambda: (with_outliers(slice(None), 3e3), with_outliers(slice(None), 1 / 3e3).t()),
}


@pytest.mark.parametrize("operands", OPERANDS.values(), ids=OPERANDS)
def test_what_needs_no_fp32(operands):
    assert assert_within_bound(*operands()) == 0


@pytest.mark.parametrize("transposed", [False, True])
def test_only_the_blocks_that_would_miss_the_bound_go_to_fp32(transposed):
    a, b = randn(1200, 900), randn(900, 500)
    b[7] *= 1e-5
    a[[3, 1199], 7] *= 1e5  # large where it counts for nothing
    a[:, 7] /= 30
    a[100] *= 1e-17
    share = assert_within_bound(*((b.t(), a.t()) if transposed else (a, b)))
    assert 0 < share < 0.1


@pytest.mark.parametrize("seed", range(6))
def test_heavy_tails(seed):
    torch.manual_seed(seed)
    a, b = (torch.empty(shape).cauchy_() for shape in [(400, 700), (700, 300)])
    assert_within_bound(a, b ** (1 + seed % 2), scatter=3**0.5)  # one rounding can make a row's whole error


@pytest.mark.parametrize("size", [1e-30, 1e-22, 1e22, 1e30])
def test_values_whose_squares_leave_floats_range(size):
    assert_within_bound(size * randn(300, 900), randn(900, 400))


@pytest.mark.parametrize("ones", [1, 2, 255, 256])
def test_the_largest_sums_neither_overflow_nor_round(ones):
    a = (torch.arange(768) % 256 < ones).float().repeat(200, 1)
    got, share = at_high(functional.matmul, a, -a.t())
    torch.testing.assert_close(got, torch.full((200, 200), -3.0 * ones), rtol=1e-6, atol=0)
    assert share == 0


@pytest.mark.parametrize("value", [nan, inf, -inf])
@pytest.mark.parametrize("side", [0, 1])
def test_nan_and_infinity_give_fp32s_result(value, side):
    operands = randn(2, 300, 300)
    operands[side, 299, 298] = value
    got, share = at_high(functional.matmul, *operands)
    torch.testing.assert_close(got, functional.matmul(*operands), rtol=0, atol=0, equal_nan=True)
    assert share == 1


def test_the_bits_do_not_depend_on_the_threads():
    args, runs = [torch.empty(700, 1300).cauchy_(), randn(300, 1300), randn(300)], []
    for threads in 1, 2, 7:
        torch.set_num_threads(threads)
        runs.append(at_high(both_ways, functional.linear, args)[0])
    torch.testing.assert_close(runs[1:], [runs[0]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("switch", "narrow"),
    [
        (lambda: None, False),
        (lambda: torch.set_float32_matmul_precision("medium"), True),
        (lambda: setattr(torch.backends, "fp32_precision", "tf32"), True),
        (lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"), True),
        (lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"), False),
    ],
    ids=["default", "medium", "every back end", "cpu", "cuda"],
)
def test_pytorchs_switches_decide(switch, narrow):
    x = randn(300, 300)
    try:
        switch()
        with imbrex.profile() as profile:
            functional.linear(x, x)
    finally:
        torch.backends.fp32_precision = "none"
        torch.set_float32_matmul_precision("highest")
    assert ("ran in int16" in str(profile)) == narrow


@pytest.mark.parametrize("prepare", [imbrex.optimize, lambda model: torch.compile(model, backend="imbrex")])
def test_a_whole_model(prepare):
    torch.compiler.reset()
    model = models.llama(hidden_size=256, intermediate_size=400, vocab_size=500)[0]
    ids = torch.randint(500, (2, 150))
    expected = gradients(model, lambda m: m(ids, labels=ids).loss)
    got, share = at_high(gradients, prepare(model), lambda m: m(ids, labels=ids).loss)
    assert 1e-5 < (got - expected).norm() / expected.norm() < 2 * TF32_ERROR
    assert share < 0.05


@pytest.mark.parametrize(("backend", "value"), [(torch.backends, "tf32"), (torch.backends.mkldnn.matmul, "bf16")])
def test_check_works_after_pytorchs_newer_switch_and_leaves_it_as_it_was(backend, value):
    model, x = torch.nn.Linear(64, 64), torch.randn(64, 64)
    try:
        backend.fp32_precision = value
        imbrex.check(model, x, lambda out: out.square().mean(), precision="int8")
        assert torch.backends.mkldnn.matmul.fp32_precision == value
    finally:
        backend.fp32_precision = "none"
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"
