"""Tutorial 2: a softmax that reads each row from memory once, however long it is."""

from pathlib import Path

import imbrex
import torch
from timing import DEVICE, race

softmax = imbrex.jit(Path(__file__).with_suffix(".h"))

print(softmax.check(lambda x: x.softmax(-1), torch.randn(3, 11, 781, device=DEVICE)))

x = torch.randn(8192, 1024, device=DEVICE)
race(lambda: softmax(x), lambda: imbrex.functional.softmax(x, -1))
