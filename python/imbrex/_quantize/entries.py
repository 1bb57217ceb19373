"""Writes and reads the entries that stand for a quantised weight in a `state_dict`."""

import torch
from torch import Tensor

from imbrex._ops.quantized_format import BLOCK_BYTES, bits_of, shape_of_blocks
from imbrex._quantize.storage import QuantizedStorage

FORMAT = 1
BLOCKS, DESCRIPTION = "weight_blocks", "weight_format"

# An entry of this shape stands under the name `weight`. A reader that does not know the format finds that it does not
# fit and raises, where it would take a missing weight for one to be made up.
PLACEHOLDER_SHAPE = 1, 1, 1


def entries_of(stored: QuantizedStorage) -> dict[str, Tensor]:
    description = [FORMAT, bits_of(stored.blocks), len(stored.blocks), stored.columns]
    return {
        "weight": torch.zeros(PLACEHOLDER_SHAPE, dtype=stored.dtype, device=stored.blocks.device),
        BLOCKS: stored.blocks,
        DESCRIPTION: torch.tensor(description, device="cpu"),
    }


def check_entries(blocks: Tensor, description: Tensor, outputs: int, inputs: int) -> None:
    """Raises a ValueError unless they hold a weight of these sizes."""
    numbers = description.flatten().tolist()
    if numbers[:1] != [FORMAT]:
        raise ValueError(f"it is in quantised format {numbers[:1]}, and this imbrex reads {FORMAT}. Upgrade it")
    if numbers[2:] != [outputs, inputs]:
        raise ValueError(f"it has {numbers[2:]} outputs and inputs, but the layer has {[outputs, inputs]}")
    bits = numbers[1]
    if bits not in BLOCK_BYTES or blocks.dtype != torch.uint8 or blocks.shape != shape_of_blocks(outputs, inputs, bits):
        raise ValueError(f"its blocks are damaged: {blocks.dtype} of {list(blocks.shape)}, for {bits} bits")
