"""Runs the operators, the tile language and Triton on targets other than this machine's own."""

import imbrex
import pytest
from imbrex._runtime.native import native
from paths import SUITES, TESTS
from subprocesses import assert_passes_on

OTHER_TARGETS = [
    name for name in ("checked", "sim-sm80", "sim-sunway", "sim-sm90", "sim-sm100") if name != imbrex.target()
]
OWN_TRITON_TESTS = {"checked": ["test_checked.py"], "sim-sunway": ["test_sunway.py"]}


@pytest.mark.parametrize(
    "target",
    [name for name in native.available_targets() if name not in (imbrex.target(), "wide") and "sim" not in name],
)
def test_the_operators_on_the_other_targets(target):
    """The Python layer is the same on each, and the C++ tests run on each too, so fewer examples do."""
    files = [TESTS / "ops" / name for name in ("test_operators.py", "test_attention.py")]
    assert_passes_on(target, *files, IMBREX_TEST_EXAMPLES="40")


@pytest.mark.parametrize("target", OTHER_TARGETS)
def test_the_language_and_the_tutorials_on_another_target(target):
    assert_passes_on(target, SUITES / "language")


@pytest.mark.parametrize(
    "target", [name for name in native.available_targets() if name != "wide" and "-sm" not in name]
)
def test_triton_on_a_target(target):
    assert_passes_on(
        target, *(SUITES / "triton" / name for name in ["test_every_target.py", *OWN_TRITON_TESTS.get(target, [])])
    )
