"""An RMS norm in Triton, with its backward pass. docs/guide/triton.md goes through it.

python triton_rms_norm.py                           checks it and times it
IMBREX_TARGET=checked python triton_rms_norm.py     looks for accesses out of bounds, and for races
"""

from typing import Any

import imbrex
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from timing import DEVICE, race

if DEVICE == "cpu":
    imbrex.triton.enable()

EPSILON = tl.constexpr(1e-6)
ROWS = 64  # that one program of the backward pass takes


@triton.jit
def forward(x, weight, y, inverse_rms, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + row * width + columns, inside, 0.0)
    scale = tl.rsqrt(tl.sum(values * values) / width + EPSILON)
    tl.store(inverse_rms + row, scale)
    tl.store(y + row * width + columns, values * scale * tl.load(weight + columns, inside), inside)


@triton.jit
def backward(x, weight, inverse_rms, dy, dx, dweights, rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    first, columns = tl.program_id(0) * ROWS, tl.arange(0, BLOCK)
    inside = columns < width
    weights, dweight = tl.load(weight + columns, inside, 0.0), tl.zeros((BLOCK,), tl.float32)
    for row in range(first, tl.minimum(first + ROWS, rows)):
        scale = tl.load(inverse_rms + row)
        x_hat = tl.load(x + row * width + columns, inside, 0.0) * scale
        gradient = tl.load(dy + row * width + columns, inside, 0.0)
        dweight += gradient * x_hat
        along_x_hat = tl.sum(gradient * weights * x_hat) / width
        tl.store(dx + row * width + columns, (gradient * weights - x_hat * along_x_hat) * scale, inside)
    # Each program has its own row of sums. One row for all would be a race.
    tl.store(dweights + tl.program_id(0) * width + columns, dweight, inside)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        x, (rows, width) = x.contiguous(), x.shape
        y, inverse_rms = torch.empty_like(x), x.new_empty(rows)
        forward[(rows,)](x, weight, y, inverse_rms, width, triton.next_power_of_2(width))
        ctx.save_for_backward(x, weight, inverse_rms)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (rows, width), programs = dy.shape, triton.cdiv(len(dy), ROWS)
        dx, dweights, block = dy.new_empty(rows, width), dy.new_empty(programs, width), triton.next_power_of_2(width)
        backward[(programs,)](*ctx.saved_tensors, dy.contiguous(), dx, dweights, rows, width, ROWS, block)
        return dx, dweights.sum(0)


def stock(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, weight.shape, weight, EPSILON.value)


def both_passes(norm: Any, x: torch.Tensor, weight: torch.Tensor, dy: torch.Tensor) -> tuple[torch.Tensor, ...]:
    y = norm(x.requires_grad_(), weight.requires_grad_())
    return y, *torch.autograd.grad(y, (x, weight), dy)


def inputs(rows: int, width: int) -> list[torch.Tensor]:
    return [torch.randn(shape, device=DEVICE) for shape in ((rows, width), (width,), (rows, width))]


small = inputs(100, 781)
found, expected = both_passes(RMSNorm.apply, *small), both_passes(stock, *(each.double() for each in small))
torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)
print("The result and both gradients agree with float64")

large = inputs(4096, 1024)
race(lambda: both_passes(RMSNorm.apply, *large), lambda: both_passes(stock, *large), "PyTorch's rms_norm")
