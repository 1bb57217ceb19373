"""The simulated targets. A process has one target, so each test that needs them runs in another."""

import importlib
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from imbrex._cli import main
from imbrex._cli.bench.timing import Effort
from paths import SUITES, TESTS
from subprocesses import assert_passes_on, python_on

FEW_EXAMPLES = {"IMBREX_TEST_EXAMPLES": "12"}  # A simulator is slow.

# The simulators also run these tests of tests/ops, and the simulated GPU the two of 16-bit floats too.
OPERATOR_TESTS = {
    "test_attention.py": "any_rank_broadcast_or_empty dropout_uses_one_mask_both_ways nan_stays_in_its_row "
    "shapes_strides_and_masks",
    "test_language_model_operators.py": "dropout_has_one_mask_both_ways_whatever_the_strides embedding gates "
    "linear_cross_entropy rms_norm rotary",
    "test_operators.py": "broadcasting cross_entropy gelu_of_extremes layer_norm linear matmul softmax "
    "softmax_of_extremes sum",
}
HALF_TESTS = {"test_half.py": "each_operator every_value_is_read_and_rounded_as_stock_does"}


def gpu_check(folder, target, *options):
    run = python_on("", TESTS / "gpu/check.py", folder, "--simulator", target, *options)
    families = json.loads((folder / "report.json").read_text())
    return run, {(family, name): case for family, cases in families.items() for name, case in cases.items()}


# Families that a chip runs as an older one does are left to that one. test_other_targets.py has `jit` on each.
@pytest.mark.parametrize(
    ("target", "families"),
    [
        ("sim-sm70", "vector gemm"),
        ("sim-sm75", "gemm"),
        ("sim-sm80", "gemm attention"),
        ("sim-sm90", "gemm attention fp8 models jit"),
        ("sim-sm100", "gemm"),
    ],
)
def test_what_gpu_check_runs(target, families, tmp_path):
    run, cases = gpu_check(tmp_path, target, "--case-seconds=300", "--only", "architecture", *families.split())
    assert run.returncode == 0, run.stdout + run.stderr
    assert {family for family, name in cases if name not in ("start", "exit")} == {"architecture", *families.split()}


def test_a_crash_a_hang_and_a_wrong_number_each_cost_one_case(tmp_path):
    faults = {"gelu 0 bf16": "crash", "add 1 fp32": "hang", "softmax 3 fp16": "wrong"}
    injections = (f"--inject={name}={fault}" for name, fault in faults.items())
    run, cases = gpu_check(tmp_path, "sim-sm90", "--only", "vector", "--case-seconds=15", *injections)
    errors = {name: case.get("error") for (_, name), case in cases.items() if case["outcome"] != "passed"}
    assert (run.returncode, list(errors)) == (1, list(faults)), run.stdout + run.stderr
    assert "ended with status -6" in errors["gelu 0 bf16"]
    assert "did not end in time" in errors["add 1 fp32"]
    assert "AssertionError" in errors["softmax 3 fp16"]
    assert len(cases) > 40
    assert run.stdout.index("add 1 fp32: ...") < run.stdout.index("add 1 fp32: failed")


def test_stopping_the_check_stops_a_hung_worker(tmp_path):
    options = "--simulator=sim-sm90", "--only=vector", "--inject=gelu 0 fp32=hang"
    with subprocess.Popen(
        [sys.executable, TESTS / "gpu/check.py", tmp_path, *options], stdout=subprocess.PIPE
    ) as check:
        next(line for line in check.stdout if b"gelu 0 fp32: ..." in line)
        (worker,) = psutil.Process(check.pid).children()
        check.terminate()
    assert json.loads((tmp_path / "report.json").read_text())["vector"]["gelu 0 fp32"]["outcome"] != "passed"
    with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
        worker.wait(5)
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("target", "others"), [("sim-sm80", "*test_sunway*"), ("sim-sunway", "*test_gpu*")])
def test_the_simulators_own_suite(target, others):
    shared = OPERATOR_TESTS | (HALF_TESTS if target == "sim-sm80" else {})
    tests = [f"{TESTS}/ops/{file}::test_{name}" for file, names in shared.items() for name in names.split()]
    assert_passes_on(target, "--ignore-glob", others, SUITES / "simulated", *tests, **FEW_EXAMPLES)


@pytest.mark.parametrize("file", ["test_gpu_fp8.py", "test_gpu_hopper.py"])
def test_hoppers_own_kernels(file):
    assert_passes_on("sim-sm90", SUITES / "simulated" / file, **FEW_EXAMPLES)


def test_the_cases_that_time_a_gpu(monkeypatch):
    monkeypatch.syspath_prepend(TESTS / "gpu")
    figures = importlib.import_module("figures")
    monkeypatch.setattr(figures, "EFFORT", Effort(1, 0, 0))
    results = [case() for _, case in figures.cases(torch.device("cpu"), shrink=128)]
    assert len(results) == 13
    assert all(len(rates) >= 3 and min(rates.values()) > 0 for rates in results), results


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="it is about a machine with no GPU")
def test_the_cuda_target_is_not_loaded_without_need(capsys):
    assert main(["info"]) == 0
    assert main(["bench", "--device", "cuda"]) == 2
    assert "needs a GPU" in capsys.readouterr().err
    assert "imbrex-cuda" not in Path("/proc/self/maps").read_text()
