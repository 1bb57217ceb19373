"""Tutorial 4: dropout that saves nothing but its seed. The kernel is its own backward."""

from pathlib import Path

import imbrex
import torch
from timing import DEVICE, race

kernel = imbrex.jit(Path(__file__).with_suffix(".h"))
dropout = imbrex.differentiable(kernel, kernel, saved=lambda x, y: ())

x, seed = torch.randn(50, 200, device=DEVICE), torch.tensor(7, device=DEVICE)
kept = dropout(torch.ones_like(x), p=0.25, seed=seed) != 0
assert 0.73 < kept.float().mean() < 0.77
print(dropout.check(lambda x: x * kept / 0.75, x, p=0.25, seed=seed))

x = torch.randn(1 << 23, device=DEVICE)  # without a seed, one is drawn from PyTorch's generator
race(lambda: dropout(x, p=0.25), lambda: imbrex.functional.dropout(x, 0.25))
