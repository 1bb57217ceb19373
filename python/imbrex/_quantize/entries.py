"""Writes and reads the entries for a quantised weight in a `state_dict`. docs/reference/formats.md lists them."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from imbrex._ops.quantized_format import BLOCK_BYTES, BLOCK_SIZE, bits_of, shape_of_blocks
from imbrex._quantize.storage import QuantizedStorage

# An entry's name is the weight's with one of these suffixes.
PLACEHOLDER, BLOCKS, DESCRIPTION, SCALES = SUFFIXES = "", "_blocks", "_format", "_scales"

# An entry of this shape stands under the weight's own name. A reader that does not know the format finds that it does
# not fit and raises, where it would take a missing weight for one to be made up.
PLACEHOLDER_SHAPE = 1, 1, 1


def entries_of(stored: QuantizedStorage) -> dict[str, Tensor]:
    """Returns a weight's entries by their suffixes."""
    entries = {
        PLACEHOLDER: torch.zeros(PLACEHOLDER_SHAPE, dtype=stored.dtype, device=stored.blocks.device),
        BLOCKS: stored.blocks,
    }
    if stored.scales is not None:
        return entries | {SCALES: stored.scales}
    *experts, outputs = stored.blocks.shape[:-2]
    sizes = bits_of(stored.blocks), outputs, stored.columns
    # Format 1 leaves it to a linear layer to say which way round its weight is.
    is_linear = not experts and not any(isinstance(layer, nn.Embedding) for layer in stored.layers)
    description = [1, *sizes] if is_linear else [2, *sizes, stored.is_transposed, *experts]
    return entries | {DESCRIPTION: torch.tensor(description, device="cpu")}


def storage_from(entries: Mapping[str, Tensor], dtype: torch.dtype, is_transposed: bool) -> QuantizedStorage:
    """Reads entries by their suffixes, or raises a ValueError. `is_transposed` is the layer's, for format 1."""
    if BLOCKS not in entries or (DESCRIPTION in entries) == (SCALES in entries):
        raise ValueError(f"it is quantised, and needs the entry {BLOCKS} with either {DESCRIPTION} or {SCALES}")
    blocks = entries[BLOCKS].contiguous()
    if SCALES in entries:
        return _mxfp4_storage(blocks, entries[SCALES].contiguous(), dtype)
    numbers = entries[DESCRIPTION].flatten().tolist()
    if numbers[:1] not in ([1], [2]):
        raise ValueError(f"it is in quantised format {numbers[:1]}, and this imbrex reads 1 and 2. Upgrade it")
    if len(numbers) not in ((4,) if numbers[0] == 1 else (5, 6)):
        raise ValueError(f"its description is damaged: {numbers}")
    _, bits, outputs, inputs, is_transposed, *experts = [*numbers, is_transposed] if numbers[0] == 1 else numbers
    is_known = bits in BLOCK_BYTES and blocks.dtype == torch.uint8
    if not is_known or blocks.shape != (*experts, *shape_of_blocks(outputs, inputs, bits)):
        raise ValueError(f"its blocks are damaged: {blocks.dtype} of {list(blocks.shape)}, for {bits} bits")
    return QuantizedStorage(blocks, inputs, dtype, bool(is_transposed))


def _mxfp4_storage(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> QuantizedStorage:
    """Reads a stack as Transformers does, for which each expert's matrix is [inputs, outputs]."""
    are_bytes = blocks.dtype == scales.dtype == torch.uint8
    if not are_bytes or scales.dim() != 3 or blocks.shape != (*scales.shape, BLOCK_SIZE // 2):
        found = " and ".join(f"{part.dtype} of {list(part.shape)}" for part in (blocks, scales))
        raise ValueError(f"its MXFP4 blocks and scales are damaged: {found}")
    return QuantizedStorage(blocks, scales.shape[-1] * BLOCK_SIZE, dtype, is_transposed=True, scales=scales)
