"""Triton finds the back end only when it is chosen."""

import imbrex
import pytest
import triton
from marks import slow
from subprocesses import python_on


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
    with pytest.raises(ImportError, match=r"works with Triton 3.6 to 3.9, but found 3.90.1"):
        imbrex.triton.enable()
