"""Work stays on stock's matrix unit unless ours was measured faster. The tests only pretend that there is one."""

import copy

import imbrex
import models
import pytest
import torch
import torch.nn.functional as F
from imbrex._ops import chunked_loss
from imbrex._runtime import matrix_units, measured
from reference import ATTENTION, gradients
from torch import nn, randn

AMX, BFMMLA = {"amx_bf16": True}, {"bf16": True}


@pytest.fixture
def pretend(default_routing, monkeypatch, tmp_path):
    """Gives a function that sets the processor's features."""
    monkeypatch.setattr(measured, "path", lambda: tmp_path / "measured.json")
    monkeypatch.setattr(matrix_units, "_is_amx_refused", lambda: False)
    measured._is_faster.cache_clear()
    yield lambda features: monkeypatch.setattr(
        matrix_units, "MATRIX_UNITS", matrix_units.matrix_units("Linux", "x86_64", features)
    )
    measured._is_faster.cache_clear()


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(128, 128)

    def forward(self, x):
        return self.layer(x), x @ x.mT, F.scaled_dot_product_attention(x, x, x)


ALL = {"linear", "matmul", ATTENTION}


def taken(autocasts, precision=None, backend=None):
    torch.compiler.reset()
    model = torch.compile(Products(), backend=backend) if backend else imbrex.optimize(Products(), precision=precision)
    with imbrex.profile() as profile, torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
        model(randn(2, 2, 200, 128))
    return ALL & set(profile.native)


def test_which_processors_have_a_unit():
    assert matrix_units.matrix_units("Linux", "x86_64", {"avx512_bf16": True}) == {}
    assert set(matrix_units.matrix_units("Darwin", "arm64", {})) == {torch.float32}


@pytest.mark.parametrize("backend", [None, "imbrex"])
def test_products_and_attention_stay_on_the_unit(pretend, backend):
    pretend(AMX)
    assert taken(autocasts=False, backend=backend) == ALL
    assert taken(autocasts=True, backend=backend) == set()


def test_a_verdict_on_single_products_does_not_cover_batches(pretend):
    pretend(AMX)
    measured.record(torch.device("cpu"), {("gemm", "bf16"): 1.5})
    assert taken(autocasts=True) == {"linear"}


def test_tiles_that_linux_refuses_are_no_unit(pretend, monkeypatch):
    pretend(AMX)
    monkeypatch.setattr(matrix_units, "_is_amx_refused", lambda: True)
    assert taken(autocasts=True) == ALL


@pytest.mark.parametrize(
    ("features", "switch", "mode", "has_unit"),
    [
        (AMX, "bf16", "", True),
        (AMX, "tf32", "", False),
        (AMX | {"amx_fp16": True}, "tf32", "", True),
        ({}, "bf16", "", False),
        (BFMMLA, "none", "BF16", True),
        (BFMMLA, "none", "STRICT", False),
    ],
)
def test_float32_that_stock_may_round_stays_on_the_unit(pretend, monkeypatch, features, switch, mode, has_unit):
    pretend(features)
    monkeypatch.setenv("ONEDNN_DEFAULT_FPMATH_MODE", mode)
    torch.backends.mkldnn.matmul.fp32_precision = switch
    assert taken(autocasts=False) == (set() if has_unit else ALL)
    assert taken(autocasts=False, precision="highest") == ALL


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "MOST_LOGITS", 0)
    monkeypatch.setattr(chunked_loss, "FEWEST_CLASSES", 16)


@pytest.mark.usefixtures("small_chunks")
def test_a_models_fused_loss_multiplies_on_the_unit(pretend):
    def loss(model):
        with torch.autocast("cpu", torch.bfloat16):
            return model(**batch).loss

    pretend(AMX)
    model, batch = models.llama()
    exact, usual = gradients(copy.deepcopy(model).double(), lambda m: m(**batch).loss), gradients(model, loss)
    with imbrex.profile() as profile:
        got = gradients(imbrex.optimize(model, fuse_loss=True), loss)
    assert not {"linear", "linear_cross_entropy"} & set(profile.native)
    assert profile.fallback["linear_cross_entropy"] == 1
    assert (got - exact).norm() <= 1.5 * (usual - exact).norm()


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("smoothing", "cap", "has_weights"), [(0, 0, False), (0.1, 0, True), (0.2, 3, False)])
def test_the_chunked_loss_is_stocks(reduction, smoothing, cap, has_weights):
    layer = x, weight, bias = [randn(shape, requires_grad=True) for shape in ((3, 7, 12), (50, 12), (50,))]
    target, class_weight = torch.randint(50, (3, 7)), torch.rand(50) if has_weights else None
    target[0, 2:] = -100
    if not smoothing:
        bias.data[:16], target[(target >= 0) & (target < 16)] = -torch.inf, 20
    logits = cap * (F.linear(*layer) / cap).tanh() if cap else F.linear(*layer)
    expected = F.cross_entropy(logits.mT, target, class_weight, reduction=reduction, label_smoothing=smoothing)
    problem = x, target, class_weight, -100, smoothing, reduction, torch.float32
    got, upstream = chunked_loss.chunked_linear_cross_entropy(weight, bias, *problem, cap), torch.rand_like(expected)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, layer, upstream) for loss in (got, expected)))


def test_the_chunked_loss_keeps_no_logits_and_refuses_a_wrong_target(pretend):
    pretend(AMX)
    x, weight, saved = randn(300, 8).bfloat16().requires_grad_(), randn(1000, 8).bfloat16().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), lambda _: None):
        imbrex.functional.linear_cross_entropy(x, weight, torch.randint(1000, (300,)))
    assert sum(saved) < 300 * 1000 / 10
    assert imbrex.functional.linear_cross_entropy(x, weight, torch.full((300,), -100)).isnan()
    with pytest.raises(IndexError, match="target 1000 is out of bounds"):
        imbrex.functional.linear_cross_entropy(x, weight, torch.full((300,), 1000))
