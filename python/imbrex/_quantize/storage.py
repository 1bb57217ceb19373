"""Holds the values of a quantised weight. The weight and its views share one of these, as tensors share a storage."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from imbrex._ops.quantized import widened_weight
from imbrex._ops.quantized_format import MXFP4, bits_of, exact_blocks
from imbrex._quantize.spilling import empty_weight


class QuantizedStorage:
    """Starts as blocks. The first write that blocks cannot hold widens it for good, and it then has `values`.

    The blocks of a matrix are [outputs, blocks along the inputs, bytes]. A stack of experts has one more axis in front.
    """

    def __init__(
        self, blocks: Tensor, columns: int, dtype: torch.dtype, is_transposed: bool, scales: Tensor | None = None
    ) -> None:
        self.blocks = blocks  # They are replaced and never changed, since a cast or a saved graph may share them.
        self.scales = scales  # Only MXFP4 keeps its scales apart from its codes.
        self.columns = columns
        self.dtype = dtype
        self.is_transposed = is_transposed  # A matrix is [inputs, outputs], as GPT-2 and gpt-oss have it.
        self.values: Tensor | None = None
        # These are told when it is widened: the tensors over it by their ids, and the layers whose weight it is.
        self.tensors: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.layers: WeakSet[Any] = WeakSet()
        self.last_saved: dict[str, Callable[[], Tensor | None]] = {}  # A tied weight's entries, as weak references.

    def __reduce__(self) -> tuple[Any, ...]:
        return QuantizedStorage, self.arguments()

    def arguments(self) -> tuple[Any, ...]:
        """Returns the plain data from which it can be made again."""
        return self.blocks, self.columns, self.dtype, self.is_transposed, self.scales

    @property
    def shape(self) -> tuple[int, ...]:
        *experts, outputs = self.blocks.shape[:-2]
        return (*experts, self.columns, outputs) if self.is_transposed else (*experts, outputs, self.columns)

    @property
    def format(self) -> str:
        return "" if self.scales is None else MXFP4

    def mapped(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "QuantizedStorage":
        """Returns a storage whose blocks and scales have gone through `function`, which may move or index them."""
        scales = None if self.scales is None else function(self.scales)
        return QuantizedStorage(function(self.blocks), self.columns, dtype or self.dtype, self.is_transposed, scales)

    def converted(self, dtype: torch.dtype, device: torch.device) -> "QuantizedStorage":
        return self.mapped(lambda part: part.to(device), dtype)

    def widened(self) -> Tensor:
        """Returns a copy at full width, which is not contiguous if the weight is transposed."""
        weight = widened_weight(self.blocks, self.columns, self.dtype, self.scales, self.format)
        if not self.is_transposed:
            return weight
        return weight.t() if weight.dim() == 2 else weight.transpose(-2, -1)

    def read(self, index: Any = ...) -> Tensor:
        """Returns a contiguous copy at full width. `index` chooses experts of a stack, or outputs of a matrix."""
        return self.mapped(lambda part: part[index]).widened().contiguous()

    def full_width_copy(self) -> Tensor:
        """Returns a copy that is meant to last. It lies in a file if memory is short."""
        values = empty_weight(self.shape, self.dtype, self.blocks.device)
        for index in range(len(values)) if values.dim() == 3 else [...]:
            values[index] = self.mapped(lambda part, index=index: part[index]).widened()  # type: ignore[misc]
        return values

    def widen(self) -> Tensor:
        """Returns the values that writes go to."""
        if self.values is None:
            with torch.inference_mode(False):  # The layer may yet be trained.
                self.values = self.full_width_copy()
                self.blocks = self.blocks.new_empty((*self.blocks.shape[:-2], 0, self.blocks.shape[-1]))
                self.scales = None
                for tensor in list(self.tensors.values()):
                    tensor.follow_storage()
                while self.layers:
                    # A layer may have been given another weight since, and may be an ordinary one by now.
                    if follow_weights := getattr(self.layers.pop(), "follow_weights", None):
                        follow_weights()
        return self.values

    def take(self, source: "QuantizedStorage") -> None:
        """Stores a copy of the blocks of another weight of the same shape."""
        with torch.inference_mode(False):
            copy = source.mapped(lambda part: part.to(self.blocks.device, copy=True).contiguous())
        self.blocks, self.scales = copy.blocks, copy.scales

    def take_if_exact(self, values: Tensor) -> bool:
        """Stores new values as blocks if that loses nothing, and says whether it did."""
        if values.is_meta or self.blocks.is_meta:
            return False
        values = values.detach().to(self.blocks.device, self.dtype)
        if values.equal(self.widened()):
            return True
        rows = values.mT if self.is_transposed else values
        if (blocks := exact_blocks(rows.flatten(0, -2), bits_of(self.blocks))) is not None:
            self.take(QuantizedStorage(blocks.unflatten(0, rows.shape[:-1]), *self.arguments()[1:4]))
        return blocks is not None
