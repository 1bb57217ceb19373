"""Tutorial 3: the built-in matrix product, with your own last step. A member is set by keyword."""

from pathlib import Path

import imbrex
import torch
import torch.nn.functional as F
from timing import DEVICE, race

layer = imbrex.jit(Path(__file__).with_suffix(".h"))

x, weight, bias = (torch.randn(shape, device=DEVICE) for shape in [(70, 50), (90, 50), (90,)])
print(layer.check(lambda a, b, bias: F.leaky_relu(a @ b + bias, 0.2), x, weight.t(), bias, slope=0.2))

x, weight, bias = (torch.randn(shape, device=DEVICE) for shape in [(1024, 768), (3072, 768), (3072,)])
race(lambda: layer(x, weight.t(), bias, slope=0.2), lambda: imbrex.functional.linear(x, weight, bias))
