"""Decides how many of a model's layers are loaded. It goes by shapes alone, so no weight has been read yet."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from imbrex._cli.check import trl_loss
from imbrex._cli.check.loading import Source
from imbrex._cli.check.units import gigabytes
from imbrex._cli.errors import UsageError
from imbrex._graph.structure import repeated_blocks

MOST_WEIGHTS_WHOLE = 1 << 30  # A larger model's fifty steps would take too long, even where it fits.
_MOST_WEIGHTS_IN_BLOCKS = 1 << 29
_MOST_LAYERS = 4
_USABLE = 0.75  # The rest of the free memory is for packed weights, and for the error of the guesses below.


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _kinds_of_block(model: nn.Module) -> set[object]:
    return {tuple(weight.shape for weight in block.parameters()) for block in repeated_blocks(model)}


@dataclass(frozen=True)
class Demand:
    """Guesses what checking takes. That only chooses the layers: the estimate that is printed is measured."""

    batch: dict[str, Any]
    trains_all: bool
    uses_trl: bool

    def least_bytes(self, skeleton: Any) -> int:
        """Counts the weights in float32, a gradient and two moments for each trained one, and the loss's tensors."""
        return 4 * (_count(skeleton) * (4 if self.trains_all else 1) + self._floats_in_loss(skeleton))

    def most_bytes(self, skeleton: Any) -> int:
        """Adds autocast's copies of the weights, and what imbrex's pool or a step with no checkpoints holds."""
        matrices = [weight for block in repeated_blocks(skeleton) for weight in block.parameters() if weight.dim() > 1]
        floats_per_token = sum(sum(weight.shape[-2:]) for weight in matrices) * 3 // 2
        floats = max(self._tokens(skeleton) * floats_per_token, self._floats_in_loss(skeleton) // 2)
        return self.least_bytes(skeleton) + 2 * _count(skeleton) + 4 * floats

    def _floats_in_loss(self, skeleton: Any) -> int:
        words = getattr(skeleton.get_output_embeddings(), "out_features", 0) if "labels" in self.batch else 0
        tokens = self._tokens(skeleton)
        return trl_loss.floats_held(tokens, words) if self.uses_trl else 3 * tokens * words

    def _tokens(self, skeleton: Any) -> int:
        """A picture or a sound has about as many values as its hidden states do."""
        width = getattr(skeleton.config.get_text_config(), "hidden_size", 1024)
        tensors = [value for value in self.batch.values() if isinstance(value, Tensor)]
        return max(each.numel() // (width if each.is_floating_point() else 1) for each in tensors)


def _shorter_skeletons(source: Source) -> dict[int | None, Any]:
    """Returns them from one layer up to a few, or as far as it takes to have each kind of block."""
    skeletons: dict[int | None, Any] = {}
    kinds = _kinds_of_block(source.skeleton)
    for layers in range(1, source.layers):
        if (skeleton := source.shorter_skeleton(layers)) is None:
            continue
        skeletons[layers] = skeleton
        with_one_more = sum(map(_count, repeated_blocks(skeleton))) * (layers + 1) // layers
        has_enough = layers >= _MOST_LAYERS or with_one_more > _MOST_WEIGHTS_IN_BLOCKS
        if has_enough and _kinds_of_block(skeleton) == kinds:
            break
    return skeletons


def layers_to_load(source: Source, demand: Demand, free_bytes: int, wanted: int | None) -> int | None:
    """Returns None for the whole model. Raises an error if not even the smallest choice fits."""
    whole = source.skeleton
    choices: dict[int | None, Any]
    if wanted is not None:
        choices = {None: whole} if wanted >= source.layers else {wanted: source.shorter_skeleton(wanted)}
        if None in choices.values():
            raise UsageError(f"{source.name} cannot be cut to {wanted} layers. Leave --layers out")
    elif _count(whole) <= MOST_WEIGHTS_WHOLE and demand.most_bytes(whole) <= _USABLE * free_bytes:
        return None
    else:
        choices = _shorter_skeletons(source) or {None: whole}
    fitting = [layers for layers, skeleton in choices.items() if demand.most_bytes(skeleton) <= _USABLE * free_bytes]
    layers = fitting[-1] if fitting else next(iter(choices))
    if (least := demand.least_bytes(choices[layers])) > free_bytes:
        part = "it" if layers is None else f"{layers} of its {source.layers} layers"
        raise UsageError(
            f"this job needs at least {gigabytes(demand.least_bytes(whole))} in float32, and {gigabytes(free_bytes)} "
            f"is free. Even to check {part} takes {gigabytes(least)}. "
            f"Try {'--lora, or ' * demand.trains_all}a smaller --batch or --length"
        )
    return layers
