"""Converts between a weight of [outputs, inputs] and its quantised blocks. docs/reference/formats.md has those."""

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.run import on_cpu

BLOCK_SIZE = 32
BLOCK_BYTES = {4: 18, 8: 34}

# In the formats of other libraries, a block is 16 bytes of codes, and the scales lie in a tensor of their own. Each
# function that takes blocks also takes those `scales` and the `format`, which are None and "" for imbrex's own.
MXFP4, NF4, FP4 = "mxfp4", "nf4", "fp4"
PAIRED_BLOCK_BYTES = 16

_NF4_BELOW_ZERO = -1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036
_LEVELS = {
    MXFP4: [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)],
    FP4: [sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)],
    NF4: [*_NF4_BELOW_ZERO, 0, 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1],
}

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


def _own_values(blocks: Tensor) -> Tensor:
    codes, scales = blocks[..., :-2], blocks[..., -2:].contiguous().view(torch.bfloat16).float()
    bits = bits_of(blocks)
    signed = codes.float() - 128 if bits == 8 else torch.cat([codes & 15, codes >> 4], -1).float() - 8
    return _levels(signed, bits) * scales


def _scale_of_each_block(scales: Tensor, format: str, count: int) -> Tensor:
    if format == MXFP4:  # A byte is the exponent of a power of two, but its highest value stands for NaN.
        return torch.exp2(scales.flatten().float() - 127).masked_fill(scales.flatten() == 255, torch.nan)
    sharing = 1  # One of bitsandbytes' scales serves a power of two of blocks, and goes on from row to row.
    while sharing * max(1, len(scales)) < count:
        sharing *= 2
    return scales.repeat_interleave(sharing)[:count]


def _paired_values(blocks: Tensor, scales: Tensor, format: str) -> Tensor:
    halves = [blocks & 15, blocks >> 4] if format == MXFP4 else [blocks >> 4, blocks & 15]
    levels = torch.tensor(_LEVELS[format], dtype=torch.float32, device=blocks.device)
    each_scale = _scale_of_each_block(scales, format, blocks.numel() // PAIRED_BLOCK_BYTES)
    return levels[torch.stack(halves, -1).flatten(-2).int()] * each_scale.view(*blocks.shape[:-1], 1)


def stock_dequantize(blocks: Tensor, columns: int, scales: Tensor | None = None, format: str = "") -> Tensor:
    """Returns the weight in float32. The blocks may have further axes before the outputs, as a stack of experts has."""
    values = _own_values(blocks) if scales is None else _paired_values(blocks, scales, format)
    return values.flatten(-2)[..., :columns]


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
