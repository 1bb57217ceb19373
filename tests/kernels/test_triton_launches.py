"""Launches of Triton kernels: their options, the autotuner, and `torch.compile`."""

import sys

import pytest
import torch
import triton
import triton.language as tl
import triton_cases
from marks import slow
from subprocesses import python_on
from triton_cases import double, doubled_sine

pytestmark = pytest.mark.usefixtures("triton_on_imbrex")


def test_bad_launches(triton_on_imbrex):
    x = torch.zeros(17)
    with pytest.raises(ValueError, match="double: y is on meta"):
        double[(1,)](x, x.to("meta"), 17, 64)
    with pytest.raises(RuntimeError, match="negative"):
        double[(-1,)](x, x, 17, 64)
    with pytest.raises(TypeError, match=r"32-bit integers, not \(2.0, 1, 1\)"):
        double[(2.0,)](x, x, 17, 64)
    with pytest.raises(ValueError, match="num_warps must be a power of 2, but it is 3"):
        double[(1,)](x, x, 17, 64, num_warps=3)
    double[(0,)](x, x, 17, 64)
    assert "triton: double" in str(triton_on_imbrex)


def test_libraries_find_pytorchs_device_by_the_targets_name():
    assert getattr(torch, triton.runtime.driver.active.get_current_target().backend) is torch.cpu


def test_a_program_can_divide_by_the_resources_of_a_kernel():
    kernel = triton_cases.meet.warmup(*torch.zeros(2, 1, dtype=torch.int32), grid=(1,))
    kernel._init_handles()
    device = triton.runtime.driver.active.utils.get_device_properties(0)
    assert device["max_shared_mem"] // kernel.metadata.shared > 0
    assert device["max_num_regs"] // (kernel.n_regs * device["warpSize"] * kernel.metadata.num_warps) > 0


def test_a_cooperative_launch():
    triton_cases.assert_cooperation(programs=torch.get_num_threads() + 3)
    with pytest.raises(RuntimeError, match="a cooperative launch may have 1024 programs"):
        triton_cases.assert_cooperation(programs=5000)


@triton.autotune([triton.Config({"BLOCK": size}, num_warps=8, maxnreg=64) for size in (64, 512)], key=["n"])
@triton.heuristics({"IS_EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def tuned(new, double, n, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr):
    NAN = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)  # The names are C++'s own.
    program = None if IS_EVEN else n > NAN
    tl.store(double + NAN, 2 * tl.load(new + NAN, program), program)


def test_autotuning_heuristics_and_timing():
    x, y = torch.randn(2, 704)

    def launch():
        return tuned[lambda meta: (triton.cdiv(704, meta["BLOCK"]),)](x, y, 704, waves_per_eu=2)

    assert "tl::contiguous(" in launch().asm["cpp"]
    assert torch.equal(y, 2 * x)
    assert triton.testing.do_bench(launch, warmup=1, rep=2) > 0


def test_the_autotuner_times_the_same_code_once_for_each_key(monkeypatch):
    timed = []
    monkeypatch.setattr(triton.testing, "do_bench", lambda run, quantiles: timed.append(run) or [1.0] * len(quantiles))
    configs = [
        triton.Config({"BLOCK": size}, num_warps=warps, num_stages=stages)
        for size in (64, 512)
        for warps, stages in ((4, 2), (8, 2), (8, 4))
    ]
    kernel, (x, y) = triton.autotune(configs, key=["length"])(double), torch.randn(2, 700)
    for length, total in (699, 2), (700, 4):
        kernel[lambda meta: (triton.cdiv(700, meta["BLOCK"]),)](x, y, length)
        assert len(timed) == total
    assert torch.equal(y, 2 * x)


@pytest.mark.parametrize("backend", ["aot_eager", slow("imbrex"), slow("inductor")])
def test_torch_compile_takes_a_launch_into_its_graph(backend, triton_on_imbrex):
    torch.compiler.reset()
    compiled = torch.compile(doubled_sine, backend=backend, fullgraph=True)
    for length in 100, 300, 70:
        x = torch.randn(length)
        torch.testing.assert_close(compiled(x), 2 * x.sin() + 1)
    assert triton_on_imbrex.native["triton"] >= 3


@pytest.mark.slow
@pytest.mark.parametrize(("start", "variables"), [("", {"TRITON_DEFAULT_BACKEND": "imbrex"}), ("late", {})])
def test_torch_compile_in_a_new_process(start, variables):
    """PyTorch remembers that it found no Triton for the CPU, if it was asked before `enable`."""
    late = "torch.compile(lambda x: x + 1, backend='eager')(x); import imbrex; imbrex.triton.enable()"
    script = f"""import sys, torch
sys.path[:0] = {sys.path!r}
x = torch.randn(100)
{late if start else ""}
from triton_cases import doubled_sine
torch.testing.assert_close(torch.compile(doubled_sine, backend="aot_eager", fullgraph=True)(x), 2 * x.sin() + 1)"""
    run = python_on("", "-c", script, **variables)
    assert run.returncode == 0, run.stderr
