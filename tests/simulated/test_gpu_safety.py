"""What stands between an untried kernel and a user's model."""

import imbrex
import pytest
import torch
from imbrex import functional
from imbrex._cli import main
from imbrex._cli.bench import gpu, workloads
from imbrex._cli.bench.measure import Result, measure
from imbrex._cli.bench.timing import Effort
from imbrex._runtime import measured, self_test
from imbrex._runtime.native import native
from reference import ATTENTION
from torch import nn, randn

DEVICE = torch.device("cpu")


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(self_test, "_verdicts", {})


def test_a_family_that_differs_from_stock_is_switched_off_with_one_warning(untried, monkeypatch, recwarn):
    monkeypatch.setattr(native, "matmul", lambda a, b, out: out.fill_(1))
    x, weight = randn(5, 8), randn(3, 8)
    with imbrex.profile() as profile:
        for _ in range(2):
            assert torch.equal(functional.linear(x, weight), nn.functional.linear(x, weight))
        functional.gelu(x)
    assert (profile.native, profile.fallback) == ({"gelu": 1}, {"linear": 2})
    assert ["matmul differs from stock" in str(warning.message) for warning in recwarn] == [True]


def test_the_trial_is_blind_to_the_callers_modes_and_leaves_no_trace(untried):
    x, state = torch.ones(4, 8), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), imbrex.profile() as profile:
        functional.gelu(x)
    assert (profile.native, profile.fallback) == ({"gelu": 1}, {})
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("backend", ["eager", "imbrex"])
def test_the_first_use_may_be_under_torch_compile(untried, backend):
    compiled = torch.compile(lambda x: functional.gelu(x), backend=backend, fullgraph=True)
    compiled(randn(4, 8))
    with imbrex.profile() as profile:
        compiled(randn(4, 8))
    assert profile.native == {"gelu": 1}


def test_a_head_that_is_too_large_goes_to_stock():
    with imbrex.profile() as profile:
        functional.scaled_dot_product_attention(*randn(3, 1, 4, 264))
    assert profile.fallback == {ATTENTION: 1}


def test_a_wrong_index_stops_the_kernel_that_would_use_it():
    with pytest.raises(IndexError, match="out of range"):
        functional.embedding(torch.tensor([3, 9]), randn(9, 4))


def test_an_allocation_that_fails_is_an_exception_and_the_next_call_works(monkeypatch):
    x, empty = randn(3, 8), torch.empty
    functional.layer_norm(x, (8,))

    def no_workspace(*args, dtype, **options):
        if dtype == torch.uint8:
            raise torch.OutOfMemoryError
        return empty(*args, dtype=dtype, **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", no_workspace)
        with pytest.raises(torch.OutOfMemoryError):
            functional.layer_norm(x, (8,))
    torch.testing.assert_close(functional.layer_norm(x, (8,)), nn.functional.layer_norm(x, (8,)))


def timed(workload, kind, speedup):
    return Result(workload, kind, 0, 0, {"stock": speedup, "imbrex": 1.0}, 0, speedup, speedup)


def why_a_product_fell_back():
    with imbrex.profile() as profile:
        imbrex.optimize(nn.Linear(8, 8))(randn(4, 8))
    return str(profile)


def test_products_are_left_to_stock_until_ours_won_every_measurement(monkeypatch):
    monkeypatch.delenv("IMBREX_FORCE")
    assert "has not measured ours faster" in why_a_product_fell_back()
    gpu.record(DEVICE, [timed("linear 1", "fp32", 1.3), timed("matmul 2", "fp32", 0.9), timed("linear 1", "bf16", 1.1)])
    assert "has not measured ours faster" in why_a_product_fell_back()
    gpu.record(DEVICE, [timed("linear 1", "fp32", 1.3)])
    assert "stock is faster at this size" in why_a_product_fell_back()
    assert measured.is_faster(DEVICE, "gemm", torch.bfloat16)
    assert not measured.is_faster(DEVICE, "attention", torch.bfloat16)


@pytest.mark.parametrize("text", ["", "[1]", '{"format": 1, "speedups": 3}', '{"format": 2, "speedups": {}}'])
def test_a_damaged_record_counts_as_none(text):
    measured.path().parent.mkdir()
    measured.path().write_text(text)
    assert not measured.is_faster(DEVICE, "gemm", torch.float32)


def test_the_benchmarks_steps_run_for_each_type():
    workload = gpu.placed(next(workloads.products(16, 8, 24, quick=True)), DEVICE)
    results = measure(workload, gpu.probes(DEVICE, 8)["fp16_gflops"], Effort(1, 0, 0), compiles=False)
    assert {result.type: set(result.seconds) for result in results} == {
        key: {"stock", "imbrex"} for key in ("fp32", "high", "bf16", "fp16")
    }


def test_a_simulator_is_not_timed(capsys):
    assert main(["bench", "--quick"]) == 2
    assert "says nothing of speed" in capsys.readouterr().err
