"""Each operator, forward and backward, over shapes and strides."""

import imbrex
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from imbrex import functional
from reference import assert_operator, assert_same_function, both_ways, native
from strategies import batches, broadcasting_to, positive, ragged, small, tensors
from torch import inf, nan, randn


@given(st.data(), batches, ragged, ragged, ragged, st.booleans())
def test_linear(data, batch, m, n, k, has_bias):
    x, weight, upstream = (data.draw(tensors(shape)) for shape in [(*batch, m, k), (n, k), (*batch, m, n)])
    assert_operator("linear", x, weight, data.draw(tensors((n,))) if has_bias else None, upstream=upstream)


@pytest.mark.parametrize("trained", [0, 1, 2])
def test_linear_computes_no_gradient_for_what_is_frozen(trained):
    args = [randn(30, 20), randn(10, 20), randn(10)]
    args[trained].requires_grad_()
    y = functional.linear(*args)
    assert sum(t is not None for t in y.grad_fn.saved_tensors) == (trained < 2)
    with imbrex.profile() as profile:
        (gradient,) = torch.autograd.grad(y, args[trained], torch.ones(30, 10))
    assert profile._efforts["linear (backward)"].flops == (2 * 30 * 20 * 10 if trained < 2 else 0)
    torch.testing.assert_close(gradient, torch.autograd.grad(F.linear(*args).sum(), args[trained])[0])


@given(st.data(), batches, ragged, ragged, ragged)
def test_matmul(data, batch, m, n, k):
    shapes = [(*data.draw(broadcasting_to(batch)), *matrix) for matrix in [(m, k), (k, n)]]
    shapes = [data.draw(st.sampled_from([shape, shape, shape, (k,)])) for shape in shapes]
    assert_operator("matmul", *(data.draw(tensors(shape)) for shape in shapes))


@given(st.data(), st.sampled_from(["add", "mul"]), batches, ragged, ragged)
def test_broadcasting(data, name, batch, rows, columns):
    a, b = (data.draw(broadcasting_to((*batch, rows, columns)).flatmap(tensors)) for _ in range(2))
    assert_operator(name, a, b)
    ours, stock = getattr(functional, name)(a, b), getattr(torch, name)(a, b)
    assert ours.numel() == 0 or ours.squeeze().stride() == stock.squeeze().stride()


def test_numbers_as_operands():
    assert_operator("add", randn(5, 7), 2.5, alpha=3)
    assert_operator("add", randn(5, 7), randn(7), alpha=-0.5)
    assert_operator("mul", randn(5, 7), 3)


@given(st.data(), batches, ragged, ragged, st.booleans())
def test_sum(data, batch, rows, columns, keepdim):
    x = data.draw(tensors((*batch, rows, columns)))
    dims = st.lists(st.integers(-x.dim(), x.dim() - 1), min_size=1, unique_by=lambda dim: dim % x.dim())
    with native("sum"):
        options = {"dim": data.draw(st.none() | dims), "keepdim": keepdim}
        assert_same_function(functional.sum, torch.sum, [x], options, scale=x.norm())


@pytest.mark.parametrize(
    ("shape", "dim"), [((5_000_000,), 0), ((3, 70001), 1), ((3, 70001), 0), ((300_000, 5), 0), ((), 0)]
)
def test_long_sums_stay_accurate(shape, dim):
    assert_operator("sum", torch.rand(shape), dim=dim)


@given(st.data(), batches, ragged, st.integers(3, 300), st.integers(1, 2), st.booleans(), st.booleans())
def test_layer_norm(data, batch, rows, columns, axes, has_weight, has_bias):
    x = data.draw(tensors((*batch, rows, columns), expanded=False))
    weight, bias = (data.draw(tensors(x.shape[-axes:])) if has else None for has in (has_weight, has_bias))
    assert_operator("layer_norm", x, x.shape[-axes:], weight, bias, upstream=data.draw(tensors(x.shape)))


@pytest.mark.parametrize("value", [1234.567, -1e-3, 3e18])
def test_layer_norm_of_a_constant_row_is_zero(value):
    assert not functional.layer_norm(torch.full((2, 301), value), (301,)).any()


@given(st.data(), batches, ragged, ragged)
def test_softmax(data, batch, rows, columns):
    x = data.draw(tensors((*batch, rows, columns)))
    dim = data.draw(st.integers(-x.dim(), x.dim() - 1))
    assert_operator("softmax", x, dim=dim, upstream=data.draw(tensors(x.shape)))


def test_softmax_of_extremes():
    assert_operator(
        "softmax", torch.tensor([[3e38, -3e38, 0], [-inf, 1, 1], [-inf] * 3, [0, nan, 1], [inf, 0, 0]]), dim=1
    )


@given(st.data(), batches, ragged, st.sampled_from(["none", "tanh"]))
def test_gelu(data, batch, columns, approximate):
    x, upstream = (data.draw(tensors((*batch, columns))) for _ in range(2))
    assert_operator("gelu", x, approximate=approximate, upstream=upstream)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_of_extremes(approximate):
    x = torch.tensor([-1e30, -50, 0, 50, 1e30, nan])
    y, dx = both_ways(functional.gelu, [x], {"approximate": approximate}, torch.ones(6))
    torch.testing.assert_close([y, dx], [x.clamp(min=0), torch.tensor([0, 0, 0.5, 1, 1, nan])], equal_nan=True)


@given(st.data(), ragged, positive, batches, st.sampled_from(["none", "mean", "sum"]), st.sampled_from([0.0, 0.2]))
def test_cross_entropy(data, rows, classes, more, reduction, smoothing):
    torch.manual_seed(rows)
    logits, target = data.draw(tensors((rows, classes, *more))), torch.randint(classes, (rows, *more))
    ignored = data.draw(st.sampled_from([-100, 0]))
    target[torch.rand(target.shape) < 0.2] = ignored
    weight = torch.rand(classes) + 0.1 if data.draw(st.booleans()) else None
    options = {"weight": weight, "ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
    assert_operator("cross_entropy", logits, target, **options)


def test_cross_entropy_of_one_row_and_of_huge_logits():
    assert_operator("cross_entropy", randn(9), torch.tensor(4))
    assert_operator("cross_entropy", randn(4, 9) + 1e6, torch.tensor([0, 1, 2, 8]))


@given(st.data(), small, small, small, small, st.integers(5, 23), st.booleans())
def test_patch_embedding(data, images, channels, height, width, size, has_bias):
    convolution = torch.nn.Conv2d(channels, 7, (height, width), (height, width), bias=has_bias)
    x, names = (
        data.draw(tensors((images, channels, size, size + 2))),
        [name for name, _ in convolution.named_parameters()],
    )

    def call(x, *weights):
        return torch.func.functional_call(convolution, dict(zip(names, weights, strict=True)), x)

    def stock(x, weight, bias=None):
        return F.conv2d(x, weight, bias, (height, width))

    imbrex.optimize(convolution)
    with native("linear"):
        assert_same_function(call, stock, [x, *convolution.parameters()])
    assert convolution(x.contiguous()).is_contiguous() or not stock(x.contiguous(), convolution.weight).is_contiguous()


def test_large_results_are_streamed_whole():
    x = randn(4100, 1040)
    assert_operator("mul", x, randn(1040))
    assert_operator("layer_norm", x, (1040,))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("linear", (randn(1700, 500), randn(90, 500), randn(90))),
        ("matmul", (randn(3, 100, 800), randn(3, 800, 70))),
        ("layer_norm", (randn(2500, 70), (70,), randn(70), randn(70))),
        ("sum", (randn(70, 90, 110), (0, 2))),
        ("gelu", (randn(100_003),)),
        ("scaled_dot_product_attention", tuple(randn(3, 1, 3, 300, 24))),
    ],
)
def test_results_have_the_same_bits_on_any_number_of_threads(name, args):
    runs = []
    for threads in 1, 2, 3, 8:
        torch.set_num_threads(threads)
        runs.append(both_ways(getattr(functional, name), args))
    torch.testing.assert_close(runs[1:], [runs[0]] * 3, rtol=0, atol=0)
