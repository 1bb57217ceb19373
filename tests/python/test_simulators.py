"""The simulated targets. A process has one target, so each test that needs them runs in another."""

import json
import sys
from pathlib import Path

import pytest
import torch
from imbrex._cli import main
from test_targets import assert_passes_on, python_on

TESTS = Path(__file__).parents[1]


@pytest.mark.parametrize("target", ["sim-sm80", "sim-sm75", "sim-sm90", "sim-sm100"])
def test_what_gpu_check_runs(target):
    run = python_on(target, TESTS / "gpu/operators.py", "cpu")
    assert run.returncode == 0, run.stdout + run.stderr
    assert json.loads(run.stdout)["linear 0 fp16"] == "passed"


@pytest.mark.parametrize(("target", "others"), [("sim-sm80", "*test_sunway*"), ("sim-sunway", "*test_gpu*")])
def test_the_simulators_own_suite(target, others):
    assert_passes_on(target, "--ignore-glob", others, TESTS / "simulated")


def test_fp8():
    assert_passes_on("sim-sm90", TESTS / "simulated/test_gpu_fp8.py")


def test_the_program_that_times_a_gpu():
    run = python_on("", TESTS / "gpu/figures.py", "cpu", "--shrink", "128")
    assert run.returncode == 0, run.stderr
    assert [speed > 0 for speed in json.loads(run.stdout).values()] == [True] * 4


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="it is about a machine with no GPU")
def test_the_cuda_target_is_not_loaded_without_need(capsys):
    assert main(["info"]) == 0
    assert main(["bench", "--device", "cuda"]) == 2
    assert "needs a GPU" in capsys.readouterr().err
    assert "imbrex-cuda" not in Path("/proc/self/maps").read_text()
