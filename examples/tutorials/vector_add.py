"""Tutorial 1: compile a kernel, and call it. Inputs broadcast, and may have any strides."""

from pathlib import Path

import imbrex
import torch
from timing import DEVICE, race

add = imbrex.jit(Path(__file__).with_suffix(".h"))

print(add(torch.ones(3, device=DEVICE), torch.arange(3.0, device=DEVICE)))
print(add.check(torch.add, torch.randn(70, 33, device=DEVICE).t(), torch.randn(70, device=DEVICE)))

a, b = torch.randn(2, 1 << 23, device=DEVICE)
race(lambda: add(a, b), lambda: imbrex.functional.add(a, b))
