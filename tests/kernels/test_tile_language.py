"""The tile language works on this machine's own target, and its tutorials compile with nvcc."""

import os
import shutil

import imbrex
import pytest
from imbrex._jit.build import Build
from marks import slow
from paths import ROOT, SUITES
from subprocesses import assert_passes_on

QUICK = "test_functions or test_an_epilogue"  # test_jit.py runs kernels of the other schedules.


@pytest.mark.parametrize("chosen", [QUICK, slow(f"not ({QUICK})")], ids=["quick", "the rest"])
def test_the_language_and_the_tutorials(chosen):
    assert_passes_on(imbrex.target(), SUITES / "language", "-k", chosen)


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
