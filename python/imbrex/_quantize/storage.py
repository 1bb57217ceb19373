"""Holds the values of a quantised weight. The weight and its views share one of these, as tensors share a storage."""

from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from imbrex._ops.quantized import widened_weight
from imbrex._ops.quantized_format import bits_of, exact_blocks


class QuantizedStorage:
    """Starts as blocks. The first write that blocks cannot hold widens it for good, and it then has `values`."""

    def __init__(self, blocks: Tensor, columns: int, dtype: torch.dtype, is_transposed: bool) -> None:
        self.blocks = blocks  # They are replaced and never changed, since a cast or a saved graph may share them.
        self.columns = columns
        self.dtype = dtype
        self.is_transposed = is_transposed  # The weight is [inputs, outputs], as GPT-2 has it.
        self.values: Tensor | None = None
        # These are told when it is widened: the tensors over it by their ids, and the layers whose weight it is.
        self.tensors: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.layers: WeakSet[Any] = WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return QuantizedStorage, (self.blocks, self.columns, self.dtype, self.is_transposed)

    @property
    def shape(self) -> tuple[int, int]:
        rows = len(self.blocks)
        return (self.columns, rows) if self.is_transposed else (rows, self.columns)

    def converted(self, dtype: torch.dtype, device: torch.device) -> "QuantizedStorage":
        return QuantizedStorage(self.blocks.to(device), self.columns, dtype, self.is_transposed)

    def read(self, rows: slice = slice(None)) -> Tensor:
        """Returns a contiguous copy at full width, of all outputs or of some."""
        weight = widened_weight(self.blocks[rows], self.columns, self.dtype)
        return (weight.T if self.is_transposed else weight).contiguous()

    def widen(self) -> Tensor:
        """Returns the values that writes go to."""
        if self.values is None:
            with torch.inference_mode(False):  # The layer may yet be trained.
                self.values = self.read().clone()
                self.blocks = self.blocks.new_empty((len(self.blocks), 0, self.blocks.shape[-1]))
                for tensor in list(self.tensors.values()):
                    tensor.follow_storage()
                while self.layers:
                    # A layer may have been given another weight since, and may be an ordinary one by now.
                    if follow_weight := getattr(self.layers.pop(), "follow_weight", None):
                        follow_weight()
        return self.values

    def take_if_exact(self, values: Tensor) -> bool:
        """Stores new values as blocks if that loses nothing, and says whether it did."""
        if values.is_meta or self.blocks.is_meta:
            return False
        values = values.detach().to(self.blocks.device, self.dtype)
        if values.equal(self.read()):
            return True
        blocks = exact_blocks(values.T if self.is_transposed else values, bits_of(self.blocks))
        if blocks is not None:
            with torch.inference_mode(False):
                self.blocks = blocks.clone()
        return blocks is not None
