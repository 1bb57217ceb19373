import os
import subprocess
import sys
from pathlib import Path

import imbrex
import pytest
from imbrex._runtime.native import native


def python_on(target, *args):
    return subprocess.run(
        [sys.executable, *args], env=os.environ | {"IMBREX_TARGET": target}, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "target",
    [name for name in native.available_targets() if name not in (imbrex.target(), "wide") and "sim" not in name],
)
def test_the_operators_on_the_other_targets(target):
    assert python_on(target, "-c", "import imbrex; print(imbrex.target())").stdout.strip() == target
    files = [Path(__file__).with_name(name) for name in ("test_operators.py", "test_attention.py")]
    run = python_on(target, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *files)
    assert run.returncode == 0, run.stdout


def test_a_target_that_cannot_run_lists_those_that_can():
    run = python_on("../abacus", "-m", "imbrex", "info")
    assert run.returncode == 2
    assert run.stderr.strip().endswith("the targets that can run here are: " + ", ".join(native.available_targets()))
    assert "Traceback" not in run.stderr
