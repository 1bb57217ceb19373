import os
import subprocess
import sys
from pathlib import Path

import imbrex
import pytest
from imbrex._runtime.native import native
from reference import CPU_FLAGS


def python_on(target, *args, **variables):
    environment = os.environ | {"IMBREX_TARGET": target} | variables
    return subprocess.run([sys.executable, *args], env=environment, capture_output=True, text=True)


def assert_passes_on(target, *args, **variables):
    run = python_on(target, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *args, **variables)
    assert run.returncode == 0, run.stdout + run.stderr
    assert " passed" in run.stdout, run.stdout  # not all skipped


def test_each_target_that_the_processor_has_is_available():
    needs = {"generic": set(), "avx2": {"avx2", "fma", "f16c"}, "neon": {"asimd"}}
    needs["avx512"] = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    assert {name for name, flags in needs.items() if flags <= CPU_FLAGS} <= set(native.available_targets())


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [name for name in native.available_targets() if name not in (imbrex.target(), "wide") and "sim" not in name],
)
def test_the_operators_on_the_other_targets(target):
    """The Python layer is the same on each, and the C++ tests run on each too, so fewer examples do."""
    files = [Path(__file__).with_name(name) for name in ("test_operators.py", "test_attention.py")]
    assert_passes_on(target, *files, IMBREX_TEST_EXAMPLES="40")


def test_a_target_that_cannot_run_lists_those_that_can():
    run = python_on("../abacus", "-m", "imbrex", "info")
    assert run.returncode == 2
    assert run.stderr.strip().endswith("the targets that can run here are: " + ", ".join(native.available_targets()))
    assert "Traceback" not in run.stderr


def test_no_target_runs_when_imbrex_is_disabled():
    """test_switch.py tries each part of imbrex in this state."""
    script = """import imbrex, torch
from imbrex._cli import main
with imbrex.profile() as profile:
    imbrex.optimize(torch.nn.Linear(512, 512))(torch.randn(512, 512)).sum().backward()
print(imbrex.target(), len(profile.native), main(["bench"]))"""
    run = python_on("", "-c", script, IMBREX_DISABLE="1")
    assert run.stdout.split() == ["off", "0", "2"], run.stderr
    assert "since IMBREX_DISABLE is set" in run.stderr
