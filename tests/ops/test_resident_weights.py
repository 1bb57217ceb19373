"""A weight is rounded by its own values and kept packed. Nothing but speed may show whether it was kept."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import imbrex
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from imbrex._runtime.native import native
from marks import not_on_windows
from reference import both_ways
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.skipif(imbrex.target() not in ("avx2", "avx512", "generic", "neon"), reason="needs a CPU")

ERRORS = {"int8": 1.2e-2, "high": 1.7e-4}  # on Gaussian operands
EACH_PRECISION = pytest.mark.parametrize("precision", ERRORS if native.run_at_peak("high") else ["int8"])


@pytest.fixture(autouse=True)
def _empty_cache():
    gc.collect()  # A model that goes takes the packed weights with it.
    imbrex.empty_cache()
    yield
    native.set_resident_share(0.25)


def linear(precision, *args):
    with imbrex.precision(precision):
        return imbrex.functional.linear(*args)


def both_products(precision, x, weight, upstream):
    x = x.detach().requires_grad_()
    y = linear(precision, x, weight)
    return y, *torch.autograd.grad(y, x, upstream)


def counted(step):
    """Returns how often a weight was packed into kept memory, and how often one was found there."""
    before = native.resident_statistics()
    step()
    after = native.resident_statistics()
    return after.published - before.published, after.found - before.found


def worst_errors(got, exact):
    return [((got - exact).norm(dim=dim) / exact.norm(dim=dim)).nan_to_num(0).max() for dim in (0, 1)]


@EACH_PRECISION
@settings(max_examples=8)
@given(st.integers(150, 300), st.integers(130, 600), st.integers(130, 400), st.booleans(), st.integers(1, 5))
def test_the_bits_do_not_depend_on_what_was_kept_or_came_before(precision, rows, inputs, outputs, by_columns, threads):
    weight = randn(inputs, outputs).T if by_columns else randn(outputs, inputs)
    x, upstream = randn(rows, inputs), randn(rows, outputs)
    x[:, 7] *= 50
    native.set_resident_share(0)
    expected = both_products(precision, x, weight, upstream)
    native.set_resident_share(0.25)
    torch.set_num_threads(threads)
    for _ in range(2):
        both_products(precision, randn(rows, inputs) * randn(inputs).exp(), weight, upstream)
    assert counted(lambda: both_products(precision, x, weight, upstream)) == (0, 2)
    torch.testing.assert_close(both_products(precision, x, weight, upstream), expected, rtol=0, atol=0)


def swap_rows(weight):
    weight[[3, 200]] = weight[[200, 3]]


CHANGES = {
    "all": lambda weight: weight.mul_(-1),
    "first": lambda weight: weight.view(-1)[:1].add_(1),
    "last": lambda weight: weight.view(-1)[-1:].add_(1),
    "two signs": lambda weight: weight.view(-1)[1000:1512:256].neg_(),
    "two rows": swap_rows,
    "not finite": lambda weight: weight[5, 5:6].fill_(torch.nan),
}


@EACH_PRECISION
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", CHANGES)
def test_a_write_that_pytorch_does_not_see_is_never_missed(precision, dtype, change):
    x, weight, upstream = (randn(shape).to(dtype) for shape in [(200, 259), (257, 259), (200, 257)])
    for _ in range(2):  # The second write meets a weight that has changed quietly before.
        for _ in range(3):
            both_products(precision, x, weight, upstream)
        CHANGES[change](weight.data)
        got, expected = (both_products(precision, x, w, upstream) for w in (weight, weight.clone()))
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_a_write_between_two_uses_in_one_call_of_a_model():
    class Twice(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            self.weight.data[1, 1] += 50
            x = super().forward(x)
            self.weight.data[1, 1] -= 50
            return x

    layer, x = Twice(128, 128).requires_grad_(False), randn(200, 128)
    expected = layer(x)
    imbrex.optimize(layer, precision="int8")
    for _ in range(4):
        assert (layer(x) - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("bits", [4, 8])
@EACH_PRECISION
def test_a_quantised_weight_is_kept_and_gives_the_bits_of_its_values(precision, bits):
    model = imbrex.quantize(nn.Sequential(nn.Linear(330, 210, bias=False)).requires_grad_(False), bits=bits)
    values = model(torch.eye(330)).T.contiguous()
    imbrex.optimize(model, precision=precision)
    x, upstream = randn(220, 330, requires_grad=True), randn(220, 210)
    x.data[:, 9] *= 40
    upstream[:, 11] *= 40

    def step():
        y = model(x)
        return y, *torch.autograd.grad(y, x, upstream)

    assert [counted(step) for _ in range(3)] == [(0, 0), (2, 0), (0, 2)]
    torch.testing.assert_close(step(), both_products(precision, x, values, upstream), rtol=0, atol=0)


@pytest.mark.skipif("high" not in EACH_PRECISION.args[1], reason="needs products in int16")
def test_a_quantised_model_that_overflows_its_part_keeps_no_large_output_layer():
    layer, head, x = imbrex.quantize(nn.Linear(600, 600)), randn(600, 600), randn(220, 600)
    for is_quantised in True, False:
        native.set_resident_share((2 << 20) / native.free_memory_bytes())
        for _ in range(3):
            with imbrex.precision("high"):
                linear("high", layer(x) if is_quantised else x, head)
        assert (native.resident_statistics().bytes < head.numel()) == is_quantised


@pytest.mark.parametrize(
    ("parts", "recomputes", "expected"), [(1, False, (0, 0)), (1, True, (1, 1)), (3, False, (2, 4)), (2, True, (2, 4))]
)
def test_a_trained_weight_is_packed_once_for_each_step(parts, recomputes, expected):
    model = imbrex.optimize(nn.Sequential(nn.Linear(128, 128), nn.Tanh()), precision="int8")
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), randn(100, 128, requires_grad=True)

    def step():
        for _ in range(parts):
            (checkpoint(model, x, use_reentrant=False) if recomputes else model(x)).square().mean().backward()
        optimizer.step()

    assert [counted(step) for _ in range(3)][-1] == expected
    assert (native.resident_statistics().bytes > 0) == (expected != (0, 0))


def test_packed_weights_go_with_empty_cache_with_their_model_and_when_idle():
    def kept_model():
        model = imbrex.optimize(nn.Linear(128, 128), precision="int8")
        model(x), model(x)
        assert native.resident_statistics().bytes > 0
        return model

    x = randn(80, 128)
    model = kept_model()
    imbrex.empty_cache()
    assert native.resident_statistics().bytes == 0
    model = kept_model()
    del model
    gc.collect()
    assert native.resident_statistics().bytes == 0
    _alive, changing = kept_model(), randn(2, 64)
    for _ in range(1300):
        linear("int8", x[:, :64], changing.normal_())
    assert native.resident_statistics().bytes == 0


def test_threads_may_share_a_weight_while_the_cache_is_emptied():
    x, weight = randn(100, 128), randn(128, 128)
    expected = linear("int8", x, weight)

    def work(number):
        if number % 7 == 0:
            imbrex.empty_cache()
        return torch.equal(linear("int8", x, weight), expected)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(200)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@not_on_windows
def test_a_child_can_multiply_though_another_thread_was_in_the_cache_at_the_fork():
    def work():
        while not stop.is_set():
            native.drop_resident_weights()
            linear("int8", x, weight), linear("int8", x, weight)

    torch.set_num_threads(1)
    x, weight, stop = randn(2, 64), randn(2, 64), threading.Event()
    with ThreadPoolExecutor(1) as threads:
        threads.submit(work)
        try:
            for _ in range(20):
                child = multiprocessing.get_context("fork").Process(
                    target=linear, args=("int8", x, weight), daemon=True
                )
                child.start()
                child.join(60)
                assert child.exitcode == 0
        finally:
            stop.set()


def cancelled_features(x, weight):
    x[:, [5, 300]] *= 1e3
    weight[:, [5, 300]] /= 1e3


def features_that_only_the_input_has(x, weight):
    x[:, [5, 300]] *= 1e3


def features_that_only_the_weight_has(x, weight):
    x[:, [5, 300]] /= 1e3
    weight[:, [5, 300]] *= 1e3


def huge_weights_that_meet_zeros(x, weight):
    x[:, :128] = 0
    weight[[17, 90], 5] = 300


def a_row_that_lives_on_the_weakest_steps(x, weight):
    weight[:, :8] /= 100
    x[3, 8:] = 0


def steps_of_zeros(x, weight):
    weight[:, ::2] = 0
    x[:, ::2] *= 1e4


def rows_of_every_size(x, weight):
    x[:4] *= torch.tensor([1e-17, 1e-12, 1e12, 1e15])[:, None]


def many_large_features_that_some_lines_ignore(x, weight):
    x[:, :64] *= 100
    weight[:128, :64] = 0


def lines_that_live_where_the_input_is_empty(x, weight):
    x[:, 1::2] = 0
    weight[:128, ::2] /= 100
    weight[128:, 1::2] /= 100


def one_massive_activation_on_pruned_weights(x, weight):
    x[201, 7] = 1e5
    weight *= torch.rand_like(weight) < 0.5


def test_an_infinity_stays_one_at_int8():
    x, weight = randn(256, 512), randn(256, 512)
    x[3, 5] = torch.inf
    assert torch.equal(linear("int8", x, weight)[3], F.linear(x, weight)[3])


@EACH_PRECISION
@pytest.mark.parametrize(
    "spoil",
    [
        many_large_features_that_some_lines_ignore,
        lines_that_live_where_the_input_is_empty,
        one_massive_activation_on_pruned_weights,
    ],
)
def test_no_column_loses_its_signal(precision, spoil):
    x, weight = randn(256, 512), randn(256, 512)
    spoil(x, weight)
    size = (x.double().square() @ weight.double().square().T).sum(0).sqrt()
    for _ in range(3):
        error = (linear(precision, x, weight) - x.double() @ weight.double().T).norm(dim=0)
        assert (error / size).max() < {"int8": 0.05, "high": 5.9e-4}[precision]


@EACH_PRECISION
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    "spoil",
    [
        cancelled_features,
        features_that_only_the_input_has,
        features_that_only_the_weight_has,
        huge_weights_that_meet_zeros,
        a_row_that_lives_on_the_weakest_steps,
        steps_of_zeros,
        rows_of_every_size,
    ],
)
def test_every_row_and_column_keeps_its_digits_on_a_kept_weight(precision, direction, spoil):
    x, weight = randn(256, 512), randn(256, 512)
    spoil(x, weight)
    exact = x.double() @ weight.double().T
    arguments = (x, weight, randn(256, 256)) if direction == "forward" else (randn(256, 256), weight.T.contiguous(), x)
    for _ in range(2):
        both_products(precision, *arguments)
    with imbrex.profile() as profile:
        got = both_products(precision, *arguments)[direction == "backward"]
    of_columns, of_rows = worst_errors(got, exact)
    assert of_rows < 2 * ERRORS[precision]
    assert of_columns < 2 * ERRORS[precision] or spoil is rows_of_every_size  # There one row makes up each column.
    assert profile.guarded_share < 0.1


@pytest.mark.parametrize("accumulates", [False, True])
def test_an_output_layer_keeps_its_mean_and_its_outliers_in_float(accumulates):
    x, weight, bias = randn(100, 96), randn(2500, 96) + 30 * randn(96), randn(2500) if accumulates else None
    x[:, 4] *= 30
    x[0] *= 1e4
    upstream = randn(100, 2500).softmax(1) - F.one_hot(torch.arange(100), 2500)
    upstream[:, 8] += 1
    upstream[:, 9] -= 1
    exact = both_ways(F.linear, [t if t is None else t.double() for t in (x, weight, bias)], upstream=upstream)
    for _ in range(3):
        y, dx, *_ = both_ways(lambda *args: linear("int8", *args), [x, weight, bias], upstream=upstream)
        centred, exact_centred = (t - t.mean(1, keepdim=True) for t in (y, exact[0]))
        assert worst_errors(centred, exact_centred)[1] < 2 * ERRORS["int8"]
        assert worst_errors(dx, exact[1])[1] < 2 * ERRORS["int8"]


@pytest.mark.slow
def test_a_wrong_share_is_refused_by_name():
    environment = os.environ | {"IMBREX_RESIDENT_SHARE": "25%"}
    done = subprocess.run([sys.executable, "-c", "import imbrex"], env=environment, capture_output=True, text=True)
    assert "IMBREX_RESIDENT_SHARE must be a number" in done.stderr
