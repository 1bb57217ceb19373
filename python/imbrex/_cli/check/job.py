"""Measures a step of a whole training job, also where only the model's first layers are loaded.

The layers that are left out are taken to cost what the loaded ones do, weight for weight. To tell the layers' cost from
that of the output layer and the loss, the blocks also take a step alone. With 2 of 32 layers, for example, a step of
the job is a step of the short model and 15 steps of its blocks.
"""

import copy
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from imbrex._check.comparison import Comparison, with_same_parameters
from imbrex._check.memory import bytes_at_rest, peak_growth, resident_bytes
from imbrex._cli.activation_checkpointing import disable_checkpointing, enable_checkpointing
from imbrex._cli.check.batches import Batches, loss_of
from imbrex._cli.check.heap import leaving_no_holes
from imbrex._graph.structure import repeated_blocks
from imbrex._optimize import optimize
from imbrex._runtime.native import RESIDENT_SHARE, native
from imbrex._runtime.pool import empty_cache

ROUNDS = 3
_ENOUGH_SECONDS = 40  # No round begins after so long, since a long step averages its own noise.
_POOL_SLACK = 1.5  # Over many lengths, the pool and the heap come to hold so many times what the longest batch needs.
_INPUTS_OF_BLOCKS = "input_ids", "attention_mask"


@dataclass(frozen=True)
class Variant:
    """Holds the model with one choice of options. All variants share their weights."""

    model: nn.Module
    blocks: nn.Module | None  # It is the model without its output layer, and None if no layer is left out.


@dataclass(frozen=True)
class Memory:
    needed: float  # These are the bytes at the job's peak, beyond those of Python and its libraries.
    packed: float  # imbrex would also keep so many bytes of packed weights, if there were room.


def _trained(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.requires_grad]


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())  # A tied weight counts once.


def stored_bytes(module: nn.Module) -> int:
    """Counts the weights as they are held, which for quantised ones is their blocks."""
    return _bytes_of(value for value in module.state_dict().values() if isinstance(value, Tensor))


def _packed_bytes() -> int:
    return int(native.resident_statistics().bytes)


def _update_seconds(weights: Sequence[nn.Parameter]) -> float:
    """Times what `Trainer` does after the backward pass: clipping, and a step of AdamW. It changes no weight."""
    optimizer = torch.optim.AdamW(weights, lr=0, fused=True)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    for _ in range(2):  # The first step allocates the moments.
        start = time.perf_counter()
        nn.utils.clip_grad_norm_(weights, max_norm=1)
        optimizer.step()
        seconds = time.perf_counter() - start
    optimizer.zero_grad()
    return seconds


def _comparison(model: nn.Module, batch: dict[str, Any], precision: str | None) -> Comparison:
    return Comparison(model, batch, partial(loss_of, mask=batch.get("attention_mask")), precision)


def _without_output_layer(model: Any) -> Any:
    """Copies the model's body, with only its blocks trained. If it has no large head, the whole model serves."""
    has_body = model.get_output_embeddings() is not None and not model.config.is_encoder_decoder
    body = model.base_model if has_body and model.main_input_name == "input_ids" else model
    shared = {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in _trained(body)}
    in_blocks = {id(weight): weight for block in repeated_blocks(body) for weight in block.parameters()}
    return copy.deepcopy(body, {id(each): each for each in (*body.parameters(), *body.buffers())} | shared | in_blocks)


@dataclass(frozen=True)
class Shortfall:
    """Says what a loaded model lacks."""

    kinds: frozenset[type] = frozenset()  # It has fewer blocks of these classes than the whole model.
    copies: float = 0  # The missing blocks have so many times the weights of those.

    @classmethod
    def of(cls, short: Any, whole: Any) -> "Shortfall":
        """Compares two skeletons."""
        blocks = list(repeated_blocks(short))
        kinds = frozenset(Counter(map(type, repeated_blocks(whole))) - Counter(map(type, blocks)))
        loaded = sum(weight.numel() for block in blocks if type(block) in kinds for weight in block.parameters())
        return cls(kinds, (whole.num_parameters() - short.num_parameters()) / loaded)

    @contextmanager
    def sharing_packed_weights(self) -> Iterator[None]:
        """Gives the loaded layers only their part of the room for packed weights, or they would be too fast."""
        native.set_resident_share(RESIDENT_SHARE / (1 + self.copies))
        try:
            yield
        finally:
            native.set_resident_share(RESIDENT_SHARE)


class Job:
    """Takes over a model that is set up for training. Take its steps inside `comparison.running` or `.timing`."""

    def __init__(self, model: Any, batches: Batches, precision: str | None, shortfall: Shortfall = Shortfall()) -> None:
        self.comparison = _comparison(model, batches.typical, precision)
        self._longest = _comparison(model, batches.longest, precision)
        self._copies = shortfall.copies
        self._lengths_vary = batches.samples is not None and (
            batches.typical["input_ids"].shape != batches.longest["input_ids"].shape
        )
        blocks = nn.ModuleList(block for block in repeated_blocks(model) if type(block) in shortfall.kinds)
        self.stock = Variant(model, _without_output_layer(model) if self._copies else None)
        if (body := self.stock.blocks) is not None:
            is_whole = type(body) is type(model)
            self._blocks_on_typical, self._blocks_on_longest = (
                _comparison(body, batch if is_whole else {key: batch[key] for key in _INPUTS_OF_BLOCKS}, precision)
                for batch in (batches.typical, batches.longest)
            )
        self._weight_bytes = stored_bytes(model) + self._copies * stored_bytes(blocks)
        self._gradient_bytes = _bytes_of(_trained(model))
        self._missing_gradient_bytes = self._copies * _bytes_of(_trained(blocks))
        scale = 1 + self._missing_gradient_bytes / self._gradient_bytes
        self._update_seconds = scale * _update_seconds(_trained(model))

    def variant(self, options: dict[str, Any], checkpointing: bool | None = None) -> Variant:
        """Returns an optimised copy. `checkpointing` is as in the job, unless it is given."""
        model, blocks = self.comparison.optimized(options), None
        if self.stock.blocks is not None:
            blocks = optimize(
                with_same_parameters(self.stock.blocks), **{"compile": False, **options, "fuse_loss": False}
            )
        for part in filter(None, (model, blocks) if checkpointing is not None else ()):
            (enable_checkpointing if checkpointing else disable_checkpointing)(part)
        return Variant(model, blocks)

    def errors(self, variant: Variant) -> tuple[float, float]:
        """Returns those of a second call, since the first may only watch whether the padding is read."""
        with leaving_no_holes():
            self.comparison.forward(variant.model.eval())
            errors = self.comparison.errors(variant.model)
        empty_cache()  # The pool would keep all that a step with no checkpoints has needed.
        return errors

    def warm_up(self, variant: Variant) -> None:
        """Makes the call that may only watch the padding, and then the step that records the plans."""
        self.comparison.forward(variant.model.train())
        if variant.blocks is not None:
            self._blocks_on_typical.forward(variant.blocks.train())
        self.seconds(variant)

    def seconds(self, variant: Variant) -> float:
        """Returns the time of a step with all layers and the optimiser."""
        seconds = self.comparison.seconds(variant.model) + self._update_seconds
        if variant.blocks is not None:
            seconds += self._copies * self._blocks_on_typical.seconds(variant.blocks)
        return seconds

    def times_in_turn(self, variants: Sequence[Variant], took_step: Callable[[], object]) -> list[list[float]]:
        """Returns each one's times. They take their steps in turn, so that ratios hold while the machine drifts."""
        times: list[list[float]] = [[] for _ in variants]
        end = time.perf_counter() + _ENOUGH_SECONDS
        while len(times[0]) < ROUNDS and time.perf_counter() < end:
            for variant, own_times in zip(variants, times, strict=True):
                own_times.append(self.seconds(variant))
                took_step()
        return times

    def memory(self, variant: Variant) -> Memory:
        """Measures the longest batch's step after a typical one, since memory is reused less well when sizes change."""

        def steps() -> None:
            self.comparison.seconds(variant.model)
            self._longest.seconds(variant.model)

        growth = peak_growth(steps, gauge=lambda: resident_bytes() - _packed_bytes())
        packed = _packed_bytes() * (1 + self._copies)
        moments = 2 * (self._gradient_bytes + self._missing_gradient_bytes)
        # The gradients appear as the saved activations go, so the missing layers never hold all of both.
        slack = _POOL_SLACK if self._lengths_vary and variant is not self.stock else 1
        missing = max(self._missing_gradient_bytes, slack * self._copies * self._saved_bytes(variant))
        return Memory(self._weight_bytes + moments + slack * growth + missing, packed)

    def _saved_bytes(self, variant: Variant) -> int:
        """Measures what the blocks keep for the backward pass."""
        if variant.blocks is None:
            return 0
        loss = self._blocks_on_longest.forward(variant.blocks.train())
        with_graph = bytes_at_rest()
        del loss
        return max(0, with_graph - bytes_at_rest())
