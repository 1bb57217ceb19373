"""Tutorial 5: a forward and a backward kernel, paired into an operator that autograd and torch.compile know."""

from pathlib import Path

import imbrex
import torch
import torch.nn.functional as F
from timing import DEVICE, race

source = Path(__file__).with_suffix(".h")
layer_norm = imbrex.differentiable(
    imbrex.jit(source, "LayerNorm"),
    imbrex.jit(source, "LayerNormBackward"),
    saved=lambda x, gain, bias, y, mean, rstd: (x, gain, mean, rstd),
)

inputs = [torch.randn(shape, device=DEVICE) for shape in [(3, 25, 200), (200,), (200,)]]
print(layer_norm.check(lambda x, gain, bias: F.layer_norm(x, [200], gain, bias), *inputs))

x, gain, bias = (torch.randn(shape, device=DEVICE, requires_grad=True) for shape in [(8192, 768), (768,), (768,)])
race(
    lambda: torch.autograd.grad(layer_norm(x, gain, bias), (x, gain, bias), x),
    lambda: torch.autograd.grad(imbrex.functional.layer_norm(x, [768], gain, bias), (x, gain, bias), x),
)
