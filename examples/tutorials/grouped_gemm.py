"""Tutorial 7: many products in one call, tuned over tile sizes. Those too large for a target are passed over."""

from pathlib import Path

import imbrex
import torch
from timing import DEVICE, race

grouped_gemm = imbrex.jit(Path(__file__).with_suffix(".h"), sizes=[(64, 64, 64), (128, 128, 128), (128, 256, 256)])


def formula(x: torch.Tensor, weights: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    return torch.cat([rows @ matrix for rows, matrix in zip(x.split(starts.diff().tolist()), weights, strict=True)])


x, weights = torch.randn(150, 70, device=DEVICE), torch.randn(4, 70, 90, device=DEVICE)
print(grouped_gemm.check(formula, x, weights, torch.tensor([0, 5, 5, 100, 150], device=DEVICE), out=(150, 90)))

x, weights = torch.randn(4096, 768, device=DEVICE), torch.randn(8, 768, 1024, device=DEVICE)
starts = torch.arange(0, 4097, 512, device=DEVICE)
race(
    lambda: grouped_gemm(x, weights, starts, out=(4096, 1024)),
    lambda: imbrex.functional.matmul(x.view(8, 512, 768), weights),
)
