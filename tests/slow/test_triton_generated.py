"""Random kernels give what Triton's interpreter gives."""

import os
import subprocess
import sys

import pytest
import random_kernels
import torch
from marks import EXAMPLES

SEEDS = range(EXAMPLES // 4)


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interpreted")
    command = [sys.executable, random_kernels.__file__, folder, *map(str, SEEDS)]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return torch.load(folder / "results.pt")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_kernel(seed, interpreted, triton_on_imbrex, tmp_path):
    results = random_kernels.results_of(seed, tmp_path)
    assert triton_on_imbrex.native["triton"] == 1
    torch.testing.assert_close(results, interpreted[seed], rtol=1e-4, atol=1e-4)
