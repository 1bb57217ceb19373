"""Kernels that run unchanged on each target."""

import runpy
from pathlib import Path

import pytest
import test_triton
import torch


def test_the_tutorial(monkeypatch, capsys):
    folder = Path(__file__).parents[2] / "examples/tutorials"
    monkeypatch.syspath_prepend(folder)
    runpy.run_path(str(folder / "triton_rms_norm.py"), run_name="__main__")
    assert "agree with float64" in capsys.readouterr().out


@pytest.mark.parametrize(("turned", "tile"), [("", (128, 128, 64)), ("ab", (16, 8, 4))])
def test_a_product(turned, tile):
    test_triton.test_products(torch.float32, torch.float32, turned, tile)


def test_scans_and_reductions():
    test_triton.test_scans_and_reductions_with_a_users_function(1)
