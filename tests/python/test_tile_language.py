"""tests/language, on each kind of target."""

import os
import shutil
from pathlib import Path

import imbrex
import pytest
from imbrex._jit.build import Build
from marks import slow
from test_targets import assert_passes_on

ROOT = Path(__file__).parents[2]
OTHER_TARGETS = [
    name for name in ("checked", "sim-sm80", "sim-sunway", "sim-sm90", "sim-sm100") if name != imbrex.target()
]
QUICK = "test_functions or test_an_epilogue"  # test_jit.py runs kernels of the other schedules.


@pytest.mark.parametrize("chosen", [QUICK, slow(f"not ({QUICK})")], ids=["quick", "the rest"])
def test_the_language_and_the_tutorials(chosen):
    assert_passes_on(imbrex.target(), ROOT / "tests/language", "-k", chosen)


@pytest.mark.slow
@pytest.mark.parametrize("target", OTHER_TARGETS)
def test_the_language_and_the_tutorials_on_another_target(target):
    assert_passes_on(target, ROOT / "tests/language")


@pytest.mark.slow
@pytest.mark.skipif("CUDACXX" not in os.environ and not shutil.which("nvcc"), reason="it needs nvcc")
@pytest.mark.parametrize("source", sorted((ROOT / "examples/tutorials").glob("*.h")), ids=lambda path: path.stem)
def test_a_tutorial_compiles_with_nvcc(source):
    names = {"layer_norm": ["LayerNorm", "LayerNormBackward"], "squared_relu_norm": ["SquaredReluNormBackward"]}
    for name in names.get(source.stem, [None]):
        kernel = imbrex.jit(source, name, sizes=[(64, 64, 64)] * (source.stem == "grouped_gemm"))
        assert b".nv_fatbin" in kernel._compile("sm_80", ())[0].library.read_bytes()


@pytest.mark.slow
@pytest.mark.skipif("CUDACXX" not in os.environ and not shutil.which("nvcc"), reason="it needs nvcc")
def test_a_maps_backward_pass_compiles_with_nvcc():
    source = imbrex.jit(ROOT / "examples/tutorials/dropout.h")._source
    assert b".nv_fatbin" in Build(source, "sm_80", (), (), wanted=[0]).library.read_bytes()
