"""Decides when a model has done enough work to pay for tracing. It goes by counts, so every run decides alike."""

import math
from collections import Counter
from typing import Any

from torch import Tensor, nn

from imbrex._graph.kv_cache import find_filling
from imbrex._runtime.calls import tensors_in

# Tracing takes about a fifth as long as so many multiply-adds do on two cores, and a fifth is about what it saves.
ENOUGH_WORK = 1 << 38
ENOUGH_CALLS = 128  # A block that needs more calls for that work spends its time in Python, which plans remove.

# A small model is traced whole, before its blocks would be. Each of its blocks adds to the time that this takes.
CALLS_BEFORE_WHOLE = 96
_MOST_BLOCKS_IN_WHOLE = 8
_MOST_WORK_OF_SMALL_BLOCK = 1 << 27

# Inference has no backward plan to record, and a third of the work for each call of Python. So it allows larger models.
_MOST_BLOCKS_IN_INFERENCE = 12
_MOST_WORK_IN_INFERENCE = 1 << 32

Kind = tuple[bool, bool]  # It says whether the model is training, and whether gradients are on.


class _History:
    def __init__(self, block: nn.Module, shape: Any) -> None:
        self.weights = sum(parameter.numel() for parameter in block.parameters())
        self.shape, self.has_changed_shape, self.calls = shape, False, 0


class Readiness:
    """Counts what one model's blocks have done. Each kind of call needs a graph, and so has to pay for itself."""

    def __init__(self) -> None:
        self._work: Counter[Kind] = Counter()
        self._calls: Counter[tuple[int, Kind]] = Counter()
        self._whole_calls: Counter[tuple[int, Kind, bool]] = Counter()  # Small calls are counted apart.
        self._blocks: dict[int, _History] = {}
        self._models: set[int] = set()
        self._has_cache = False
        self._elements = 0  # The largest tensor in the model's latest call had so many.
        self._work_per_element = 0.0  # The largest block does so much for each of them.

    def observe(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> int:
        """Notes the shape of a call's tokens. Returns about how many multiply-adds its forward pass takes."""
        if not (tensors := args if args and type(args[0]) is Tensor else tensors_in((args, kwargs))):
            return 0
        shape = () if tensors[0].is_nested else tensors[0].shape
        if (history := self._blocks.get(id(block))) is None:
            history = self._blocks[id(block)] = _History(block, shape)
            self._has_cache |= find_filling(block, args, kwargs) is not None
        history.has_changed_shape |= shape != history.shape
        history.calls += 1
        work = math.prod(shape[:-1]) * history.weights
        if self._elements:
            self._work_per_element = max(self._work_per_element, work / self._elements)
        return work

    def count(self, block: nn.Module, kind: Kind, args: Any, kwargs: dict[str, Any]) -> bool:
        """Counts a call of a block, and says whether the next ones of its kind are to be traced."""
        passes = 3 if any(kind) else 1  # A backward pass takes twice the work of the forward pass.
        self._work[kind] += passes * self.observe(block, args, kwargs)
        self._calls[id(block), kind] += 1
        return self._work[kind] >= ENOUGH_WORK or self._calls[id(block), kind] >= ENOUGH_CALLS

    def may_be_whole(self, kind: Kind, blocks: int) -> bool:
        """Says whether any call may be traced whole. Each tensor of a returned KV cache would need an autograd node."""
        return not self._has_cache and blocks <= (_MOST_BLOCKS_IN_WHOLE if any(kind) else _MOST_BLOCKS_IN_INFERENCE)

    def is_first_call(self, model: nn.Module) -> bool:
        is_first = id(model) not in self._models
        self._models.add(id(model))
        return is_first

    def count_whole(self, model: nn.Module, kind: Kind, elements: int, may_skip_padding: bool) -> bool:
        """Counts a call of the whole model, whose largest tensor has so many elements. Says whether to run it whole.

        A whole model computes its padding, which only a small call can afford if its blocks would have skipped that.
        """
        self._elements, work = elements, elements * self._work_per_element
        is_small = work <= _MOST_WORK_OF_SMALL_BLOCK
        if not is_small and (any(kind) or may_skip_padding or work > _MOST_WORK_IN_INFERENCE):
            return False
        self._whole_calls[id(model), kind, is_small] += 1
        return work > 0 and self._whole_calls[id(model), kind, is_small] > CALLS_BEFORE_WHOLE

    def has_kept_its_shape(self, block: nn.Module) -> bool | None:
        """Says whether a block's tokens have always had one shape. It is None until there have been two calls."""
        history = self._blocks.get(id(block))
        return None if history is None or history.calls < 2 else not history.has_changed_shape

    def have_all_kept_their_shapes(self) -> bool:
        return not any(history.has_changed_shape for history in self._blocks.values())
