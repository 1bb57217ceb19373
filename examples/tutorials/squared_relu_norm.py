"""Tutorial 8: a fusion that imbrex does not ship, against torch.compile's code for the same formula."""

from pathlib import Path

import imbrex
import torch
import torch.nn.functional as F
from timing import DEVICE, race

source = Path(__file__).with_suffix(".h")
fused = imbrex.differentiable(
    imbrex.jit(source, "SquaredReluNorm"),
    imbrex.jit(source, "SquaredReluNormBackward"),
    saved=lambda x, bias, gain, y, rstd: (x, bias, gain, rstd),
)


def formula(x: torch.Tensor, bias: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return F.rms_norm((x + bias).relu().square(), gain.shape, gain, 1e-6)


print(fused.check(formula, *(torch.randn(shape, device=DEVICE) for shape in [(75, 200), (200,), (200,)])))

compiled = torch.compile(formula)
*inputs, dout = (torch.randn(n, device=DEVICE, requires_grad=True) for n in [(4096, 768), 768, 768, (4096, 768)])
race(
    lambda: torch.autograd.grad(fused(*inputs), inputs, dout),
    lambda: torch.autograd.grad(compiled(*inputs), inputs, dout),
    "torch.compile",
)
