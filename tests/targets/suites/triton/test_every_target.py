"""Kernels that run unchanged on each target."""

import runpy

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


def test_scans_and_reductions():
    triton_cases.assert_scan_and_reduction(1)
