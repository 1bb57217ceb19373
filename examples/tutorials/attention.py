"""Tutorial 6: attention with your own scores, which are never stored. It is called as PyTorch's is."""

from pathlib import Path

import imbrex
import torch
import torch.nn.functional as F
from timing import DEVICE, race

attention = imbrex.jit(Path(__file__).with_suffix(".h"))


def formula(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    positions = torch.arange(70, device=DEVICE)
    distance, slopes = positions[:, None] - positions, 2.0 ** (-2.0 * positions[1:5, None, None])
    bias = (-distance * slopes).masked_fill((distance < 0) | (distance >= 40), -torch.inf)
    return F.scaled_dot_product_attention(query, key, value, bias.double())


print(attention.check(formula, *torch.randn(3, 2, 4, 70, 32, device=DEVICE), is_causal=True, heads=4, window=40))

*inputs, dout = (torch.randn(2, 12, 512, 64, device=DEVICE, requires_grad=True) for _ in range(4))
race(
    lambda: torch.autograd.grad(attention(*inputs, is_causal=True, heads=12, window=256), inputs, dout),
    lambda: torch.autograd.grad(imbrex.functional.scaled_dot_product_attention(*inputs, is_causal=True), inputs, dout),
)
