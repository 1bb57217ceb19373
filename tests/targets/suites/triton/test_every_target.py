"""Kernels that run unchanged on each target."""

import runpy

import imbrex
import pytest
import torch
import triton_cases
from paths import TUTORIALS


def test_the_tutorial(monkeypatch, capsys):
    monkeypatch.syspath_prepend(TUTORIALS)
    runpy.run_path(str(TUTORIALS / "triton_rms_norm.py"), run_name="__main__")
    assert "agree with float64" in capsys.readouterr().out


@pytest.mark.parametrize(("turned", "tile"), [("", (128, 128, 64)), ("ab", (16, 8, 4))])
def test_a_product(turned, tile):
    triton_cases.assert_product(torch.float32, torch.float32, turned, tile)


@pytest.mark.skipif(imbrex.target() == "sim-sunway", reason="Sunway moves no less than 4 bytes")
@pytest.mark.parametrize(("dtype", "sum_type"), [(torch.bfloat16, torch.float32), (torch.int8, torch.int32)])
def test_a_product_of_narrow_factors(dtype, sum_type):
    triton_cases.assert_product(dtype, sum_type, "b", (32, 64, 64))


def test_scans_and_reductions():
    triton_cases.assert_scan_and_reduction(1)
