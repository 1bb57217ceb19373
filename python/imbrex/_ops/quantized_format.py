"""Converts between a weight of [outputs, inputs] and its quantised blocks. docs/quantization.md has the format."""

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.run import on_cpu

BLOCK_SIZE = 32
BLOCK_BYTES = {4: 18, 8: 34}

_BLOCKS_AT_ONCE = 1 << 12


def bits_of(blocks: Tensor) -> int:
    return 8 if blocks.shape[-1] == BLOCK_BYTES[8] else 4


def shape_of_blocks(outputs: int, inputs: int, bits: int) -> tuple[int, int, int]:
    return outputs, -(-inputs // BLOCK_SIZE), BLOCK_BYTES[bits]


def to_blocks(weight: Tensor, bits: int) -> Tensor:
    """Rounds a weight, which must be finite and on the CPU."""
    blocks = torch.empty(shape_of_blocks(len(weight), weight.shape[1], bits), dtype=torch.uint8, device="cpu")
    on_cpu(weight.dtype)("quantize", weight=weight.detach(), blocks=blocks)
    return blocks


def _levels(codes: Tensor, bits: int) -> Tensor:
    """Returns what signed codes stand for, before they are scaled."""
    return codes if bits == 8 else codes * (1 + codes * codes / 128)


def stock_dequantize(blocks: Tensor, columns: int) -> Tensor:
    codes, scales = blocks[..., :-2], blocks[..., -2:].contiguous().view(torch.bfloat16).float()
    bits = bits_of(blocks)
    signed = codes.float() - 128 if bits == 8 else torch.cat([codes & 15, codes >> 4], -1).float() - 8
    return (_levels(signed, bits) * scales).flatten(1)[:, :columns]


def exact_blocks(weight: Tensor, bits: int) -> Tensor | None:
    """Returns blocks that widen to exactly this weight, in its own type, or None if it finds none.

    It undoes a widening, as when DDP sends one process's weights to the others. `to_blocks` cannot, since it may choose
    other scales for weights that were rounded before.
    """
    values = F.pad(weight, (0, -weight.shape[1] % BLOCK_SIZE)).reshape(-1, BLOCK_SIZE)
    blocks = values.new_empty((len(values), BLOCK_BYTES[bits]), dtype=torch.uint8)
    for part, found in zip(values.split(_BLOCKS_AT_ONCE), blocks.split(_BLOCKS_AT_ONCE), strict=True):
        if not _find_blocks(part, found):
            return None
    return blocks.view(shape_of_blocks(len(weight), weight.shape[1], bits))


def _find_blocks(values: Tensor, blocks: Tensor) -> bool:
    """Fills in a block for each row of 32 values, and says whether all of them are exact.

    Rounding gives a block's largest weight one of the lowest codes, and each of those implies a scale. If the values
    were rounded to 16 bits afterwards, the true scale may be a neighbour of that one.
    """
    bits = bits_of(blocks)
    levels = _levels(torch.arange(2**bits, dtype=torch.float32, device=values.device) - 2 ** (bits - 1), bits)
    edges, left = (levels[1:] + levels[:-1]) / 2, torch.arange(len(values), device=values.device)
    for level, step in ((level, step) for level in levels[:4] for step in (0, 1, -1)):
        wanted = values[left]
        largest = wanted.gather(1, wanted.abs().argmax(1, keepdim=True)).float()
        scales = ((largest / level).bfloat16().view(torch.int16) + step).view(torch.bfloat16)
        codes = torch.bucketize((wanted.float() / scales.float()).nan_to_num(0), edges).to(torch.uint8)
        packed = codes if bits == 8 else codes[:, :16] | codes[:, 16:] << 4
        blocks[left] = guess = torch.cat([packed, scales.view(torch.uint8)], 1)
        left = left[(stock_dequantize(guess[:, None], BLOCK_SIZE).to(values.dtype) != wanted).any(1)]
        if len(left) == 0:
            return True
    return False
