"""tests/language, on each kind of target."""

import os
import shutil
from pathlib import Path

import imbrex
import pytest
from imbrex._jit.build import Build
from test_targets import assert_passes_on, slow_unless_own

ROOT = Path(__file__).parents[2]
TARGETS = [imbrex.target(), "checked", "sim-sm80", "sim-sunway", "sim-sm90", "sim-sm100"]


@pytest.mark.parametrize("target", slow_unless_own(dict.fromkeys(TARGETS)))
def test_the_language_and_the_tutorials(target):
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
