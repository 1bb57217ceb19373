"""What stands between an untried kernel and a user's model."""

import math
from itertools import chain, repeat

import imbrex
import pytest
import torch
from imbrex import functional
from imbrex._cli import main
from imbrex._cli.bench import gpu, workloads
from imbrex._cli.bench.measure import Result, measure
from imbrex._cli.bench.timing import Effort
from imbrex._runtime import measured
from imbrex._runtime.gpu import self_test
from reference import ATTENTION
from torch import nn, randn

DEVICE = torch.device("cpu")


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(self_test, "_verdicts", {})
    monkeypatch.setattr(self_test, "is_skipped", False)


@pytest.mark.parametrize(
    ("fault", "told"),
    [("wrong", "gelu differs from stock"), ("crash", "ended with status -6"), ("hang", "did not end")],
)
def test_a_broken_family_is_switched_off_with_one_warning(fault, told, untried, monkeypatch, recwarn):
    monkeypatch.setenv("IMBREX_SIM_FAULT", fault)
    if fault == "hang":
        monkeypatch.setattr(self_test, "_MOST_SECONDS", 6)
    x = randn(5, 8)
    with imbrex.profile() as profile:
        for _ in range(2):
            assert torch.equal(functional.gelu(x), nn.functional.gelu(x))
    assert (profile.native, profile.fallback) == ({}, {"gelu": 2})
    assert [told in str(warning.message) for warning in recwarn] == [True]


def test_only_the_broken_family_is_switched_off_and_a_pass_is_remembered(untried, monkeypatch):
    x = randn(5, 8)
    functional.gelu(x)
    self_test._verdicts.clear()
    monkeypatch.setenv("IMBREX_SIM_FAULT", "crash")
    with pytest.warns(UserWarning, match="its gemm kernels"):
        functional.linear(x, x)
    monkeypatch.delenv("IMBREX_SIM_FAULT")
    with imbrex.profile() as profile:
        functional.gelu(functional.linear(x, x))
    assert (profile.native, profile.fallback) == ({"gelu": 1}, {"linear": 1})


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


def record(start, kind, speedups):
    """Of the workloads whose names start so. The last speed-up repeats, and None is no result."""
    names = [workload.name for workload in gpu.WORKLOADS if workload.name.startswith(start)]
    pairs = zip(names, chain(speedups, repeat(speedups[-1])), strict=False)
    gpu.record(DEVICE, [Result(name, kind, 0, 0, {"stock": s, "imbrex": 1.0}, 0, s, s) for name, s in pairs if s])


def profile_of(module, backend=None):
    with imbrex.profile() as profile:
        (torch.compile(module, backend=backend) if backend else imbrex.optimize(module))(randn(4, 8))
    return profile


@pytest.mark.parametrize(("module", "start"), [(nn.Linear(8, 8), ("linear", "matmul")), (nn.LayerNorm(8), "")])
def test_a_family_is_left_to_stock_until_ours_won_every_measurement(module, start, monkeypatch):
    monkeypatch.delenv("IMBREX_FORCE")
    lost = [1.3, 0.9] * len(gpu.WORKLOADS)
    for kind, speedups in ("bf16", [1.3]), ("fp32", [1.3, None]), ("fp32", lost):
        record(start, kind, speedups)
        assert "has not measured ours faster" in str(profile_of(module))
    record(start, "fp32", [1.3])
    assert "stock is faster at this size" in str(profile_of(module))


def test_a_models_own_precision_chooses_the_trial_and_the_measurement(untried, monkeypatch):
    tried, model = [], imbrex.optimize(nn.Linear(8, 8), precision="high")
    monkeypatch.setattr(self_test, "_try", lambda device, *arguments: tried.append(arguments) or "")
    model(randn(4, 8))
    assert [arguments for arguments in tried if arguments[0] == "gemm"] == [("gemm", "float32", "high")]

    monkeypatch.delenv("IMBREX_FORCE")
    for kind, told in ("fp32", "has not measured ours faster"), ("high", "stock is faster at this size"):
        record(("linear", "matmul"), kind, [1.3])
        with imbrex.profile() as profile:
            model(randn(4, 8))
        assert told in str(profile)


def test_the_compile_back_end_fuses_only_measured_families_at_measured_sizes(monkeypatch):
    def taken():
        torch.compiler.reset()
        return set(profile_of(block, "imbrex").native)

    def block(x):
        heads = (nn.functional.silu(x) * (x + 1))[None, None]
        return (heads @ heads.mT * 0.3).softmax(-1) @ heads

    monkeypatch.delenv("IMBREX_FORCE")
    with monkeypatch.context() as patch:
        patch.setitem(measured.SMALLEST_ON_GPU, "vector", 0)
        assert not taken()
        record(tuple({w.name for w in gpu.WORKLOADS if gpu._family(w.name) == "vector"}), "fp32", [1.3])
        assert taken()
        assert ATTENTION not in taken()
        record("attention", "fp32", [1.3])
        assert ATTENTION in taken()
    assert not taken()


def test_another_back_end_keeps_an_optimised_models_calls(monkeypatch):
    monkeypatch.delenv("IMBREX_FORCE")
    record("", "fp32", [1.3])
    assert not profile_of(imbrex.optimize(nn.Sequential(nn.Linear(8, 8), nn.GELU())), "aot_eager").native


def test_adamw_waits_for_its_measurement_unless_it_compensates(monkeypatch):
    def step(dtype):
        parameter = nn.Parameter(randn(8, dtype=dtype))
        parameter.grad = torch.ones_like(parameter)
        with imbrex.profile() as profile:
            imbrex.optim.AdamW([parameter]).step()
        return dict(profile.native)

    monkeypatch.delenv("IMBREX_FORCE")
    assert (step(torch.float32), step(torch.bfloat16)) == ({}, {"adamw": 1})
    record("adamw", "fp32", [1.1])
    assert step(torch.float32) == {"adamw": 1}


def test_no_call_is_taken_that_is_smaller_than_all_the_measured_ones():
    least = {}
    for workload in gpu.WORKLOADS:
        sizes, family = [int(size) for size in workload.name.split()[1].split("x")], gpu._family(workload.name)
        work = math.prod(sizes) * (sizes[2] if family == "attention" else 1)
        least[family] = min(work, least.get(family, work))
    assert least.items() >= measured.SMALLEST_ON_GPU.items()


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
