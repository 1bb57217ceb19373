"""How Triton finds the back end, and tests/triton on each target."""

from pathlib import Path

import imbrex
import pytest
import triton
from imbrex._runtime.native import native
from marks import slow
from test_targets import assert_passes_on, python_on

TESTS = Path(__file__).parents[1] / "triton"
OWN_TESTS = {"checked": ["test_checked.py"], "sim-sunway": ["test_sunway.py"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", [name for name in native.available_targets() if name != "wide" and "-sm" not in name]
)
def test_on_a_target(target):
    assert_passes_on(target, *(TESTS / name for name in ["test_every_target.py", *OWN_TESTS.get(target, [])]))


def test_triton_is_left_alone_unless_imbrex_is_chosen():
    script = """import sys, triton
assert not triton.backends.backends["imbrex"].driver.is_active()
assert not {"imbrex", "torch"} & set(sys.modules)"""
    run = python_on("", "-c", script)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize(
    ("target", "printed"), [("generic", "arch='generic'"), slow("sim-sm80", "but not on sim-sm80")]
)
def test_the_variable_chooses_it(target, printed):
    script = "import triton; print(triton.runtime.driver.active.get_current_target())"
    run = python_on(target, "-c", script, TRITON_DEFAULT_BACKEND="imbrex")
    assert printed in run.stdout + run.stderr


def test_another_release_is_refused(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.90.1")
    with pytest.raises(ImportError, match=r"works with Triton 3.9, but found 3.90.1"):
        imbrex.triton.enable()
