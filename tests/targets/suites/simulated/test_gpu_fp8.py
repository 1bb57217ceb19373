import imbrex
import pytest
import torch
import torch.nn.functional as F
from imbrex import functional
from torch import nn

on_hopper = pytest.mark.skipif(imbrex.target() != "sim-sm90", reason="FP8 needs Hopper")
TYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def quantised(matrix, kind, lanes):
    """With a scale for each block of `lanes` rows by 128 columns."""
    padded = F.pad(matrix.detach().float(), (0, -matrix.shape[1] % 128, 0, -matrix.shape[0] % lanes))
    blocks = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, lanes))
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-30) / torch.finfo(TYPES[kind]).max
    values = (blocks / scales).to(TYPES[kind]).double() * scales
    return values.reshape(padded.shape)[: len(matrix), : matrix.shape[1]]


def product(a, b, kind):
    return quantised(a, kind, 1) @ quantised(b.t(), "e4m3", 128).t()


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@on_hopper
@pytest.mark.parametrize("gradients", TYPES)
def test_the_three_products(gradients):
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in [(270, 900), (140, 900), 140])
    dy = torch.randn(270, 140)
    with imbrex.fp8(gradients), imbrex.profile() as profile:
        y = functional.linear(x, weight, bias)
    dx, dweight, dbias = torch.autograd.grad(y, (x, weight, bias), dy)  # outside, and still in FP8
    assert profile.native == {"linear": 1, "fp8": 1}
    torch.testing.assert_close(dbias, dy.sum(0), rtol=1e-5, atol=1e-4)
    for actual, a, b, kind in (
        (y - bias, x, weight.t(), "e4m3"),
        (dx, dy, weight, gradients),
        (dweight, dy.t(), x, gradients),
    ):
        assert error(actual, product(a, b, kind)) < 1e-3
        assert 0.02 < error(actual, a @ b) < (0.05 if kind == "e4m3" else 0.06)


@on_hopper
def test_a_long_positive_sum_is_promoted_and_scales_follow_the_blocks():
    x, weight = torch.rand(8, 8192), torch.rand(8, 8192)
    x[1] *= 1e-20
    x[2] = 0
    x[3, :128] *= 1e6
    with imbrex.fp8():
        torch.testing.assert_close(
            functional.linear(x, weight).double(), product(x, weight.t(), "e4m3"), rtol=1e-3, atol=0
        )
        x[4, 0] = torch.nan
        assert functional.linear(x, weight).isnan().any(1).tolist() == [row == 4 for row in range(8)]


@on_hopper
@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_follows_the_switch(compiled, monkeypatch):
    layers, x = (
        nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16)).bfloat16(),
        torch.randn(20, 32).bfloat16(),
    )
    expected = layers(x)
    model = torch.compile(lambda x: layers(x), backend="imbrex") if compiled else imbrex.optimize(layers)
    if not compiled:
        monkeypatch.delenv("IMBREX_FORCE")
    with imbrex.profile() as profile:
        assert error(model(x), expected) < 0.01
        with imbrex.fp8():
            y = model(x)
    y.sum().backward()
    assert profile.native["fp8"] == 2
    assert error(y, expected) < 0.1
    assert all(parameter.grad.isfinite().all() for parameter in layers.parameters())


@on_hopper
def test_opcheck():
    x, weight = torch.randn(2, 8, 16)
    torch.library.opcheck(
        torch.ops.imbrex.linear_backward, (torch.randn(8, 8), x, weight, True, False, None, 16, torch.float32, "e5m2")
    )
    torch.library.opcheck(torch.ops.imbrex.linear, (x.clone().requires_grad_(), weight, None, "e4m3"))


@pytest.mark.skipif(imbrex.target() == "sim-sm90", reason="it is about other devices")
def test_elsewhere_it_warns_and_changes_nothing():
    x = torch.randn(8, 16)
    with imbrex.fp8(), pytest.warns(UserWarning, match="has no effect"):
        y = functional.linear(x, x)
    assert torch.equal(y, functional.linear(x, x))
    with pytest.raises(ValueError, match="must be 'e4m3' or 'e5m2'"):
        imbrex.fp8("e3m4")
