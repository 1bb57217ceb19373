"""Chooses the weights of a model that are quantised, by its structure alone."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from imbrex._graph.structure import repeated_blocks
from imbrex._quantize.config import QuantizationConfig
from imbrex._quantize.layer import Quantized
from imbrex._quantize.weight import QuantizedWeight


class Place(NamedTuple):
    """Says where a model keeps a parameter."""

    module: nn.Module
    name: str

    @staticmethod
    def of(model: nn.Module, full_name: str) -> "Place":
        path, _, name = full_name.rpartition(".")
        return Place(model.get_submodule(path), name)

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.name)  # type: ignore[no-any-return]

    @property
    def is_transposed(self) -> bool:
        """Says whether the weight's last two axes are [inputs, outputs], as GPT-2's and gpt-oss's are."""
        if self.weight.dim() == 3:
            return _are_stacks_transposed(self.module)
        return not isinstance(self.module, nn.Linear | nn.Embedding)


def _is_linear(module: nn.Module) -> bool:
    """Says whether a module is a linear layer, which may have its weight as [inputs, outputs], as GPT-2's do."""
    own = dict(module.named_parameters(recurse=False))
    if isinstance(module, nn.Linear):
        return "weight" in own
    if own.keys() != {"weight", "bias"} or next(module.children(), None) is not None:
        return False
    return own["weight"].dim() == 2 and own["weight"].shape[1:] == own["bias"].shape


def _stacks(module: nn.Module) -> list[Place]:
    """Returns the parameters with a matrix for each expert. A convolution's has three axes too."""
    counts = [value for name, value in vars(module).items() if name.endswith("experts") and type(value) is int]
    return [
        Place(module, name)
        for name, weight in module.named_parameters(recurse=False)
        if weight.dim() == 3 and len(weight) in counts and min(weight.shape[1:]) > 1
    ]


def _are_stacks_transposed(module: nn.Module) -> bool:
    """Most of Transformers' experts say so. In the others, the first stack is the one that reads the hidden states.

    A wrong answer would cost speed and memory, since each product would then widen its weight, but change no result.
    """
    if isinstance(answer := getattr(module, "is_transposed", None), bool):
        return answer
    _, height, width = next(weight.shape for weight in module.parameters(recurse=False) if weight.dim() == 3)
    return height != width and height in (getattr(module, "hidden_size", None), getattr(module, "hidden_dim", None))


def _adapters(model: nn.Module) -> set[nn.Module]:
    """Finds the adapters: the layers in a wrapper other than its base, whose weight it may show as its own."""
    found: set[nn.Module] = set()
    for wrapper in model.modules():
        if isinstance(base := getattr(wrapper, "base_layer", None), nn.Module):
            found.update({*wrapper.modules()} - {*base.modules()})
        elif next(wrapper.children(), None) is not None and (weight := getattr(wrapper, "weight", None)) is not None:
            found.update(part for part in wrapper.modules() if _is_linear(part) and part.weight is not weight)
    return found


def _parts(model: nn.Module, getter: str) -> list[nn.Module]:
    """Returns the modules in what `get_input_embeddings` or `get_output_embeddings` gives, if the model has that."""
    try:
        part = getattr(model, getter, lambda: None)()
    except NotImplementedError:
        return []
    return list(part.modules()) if isinstance(part, nn.Module) else []


def _frozen_if_any(places: Iterable[Place], only_frozen: bool = False) -> set[Place]:
    left = {place for place in places if not isinstance(place.weight, QuantizedWeight)}
    frozen = {place for place in left if not place.weight.requires_grad}
    return frozen if frozen or only_frozen else left


def _in_blocks(modules: set[nn.Module], shared: set[Place]) -> set[Place]:
    """Returns the linear layers' weights and the stacks. What an earlier `quantize` has left trainable stays so."""
    places = {Place(module, "weight") for module in modules if _is_linear(module)}
    places.update(place for module in modules for place in _stacks(module))
    earlier = [
        stored for part in modules if isinstance(part, Quantized) for stored in part.quantized_storages().values()
    ]
    return _frozen_if_any(places - shared, only_frozen=any(stored.scales is None for stored in earlier))


def _requested(option: str, layers: list[nn.Module], needed: str) -> set[Place]:
    if not layers:
        raise ValueError(f"{option}=True needs {needed}, and this model has none")
    return _frozen_if_any(Place(layer, "weight") for layer in layers)


def weights_to_quantize(
    model: nn.Module, config: QuantizationConfig, tied: Mapping[str, str] | None = None
) -> list[dict[str, Place]]:
    """Returns the weights to quantise, each as all of its places by their full names.

    `tied` leads from a parameter's name to that of another, with which it has yet to be tied.
    """
    sharing: dict[int, dict[str, Place]] = defaultdict(dict)
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            full_name = f"{path}.{name}".removeprefix(".")
            source: Any = Place.of(model, tied[full_name]).weight if tied and full_name in tied else weight
            sharing[id(source)][full_name] = Place(module, name)
    shared = {place for places in sharing.values() if len(places) > 1 for place in places.values()}

    adapters, head = _adapters(model), _parts(model, "get_output_embeddings")
    inside = {part for block in list(repeated_blocks(model)) or [model] for part in block.modules()}
    chosen = _in_blocks(inside - adapters - set(head), shared)
    if config.embeddings:
        parts = _parts(model, "get_input_embeddings") or model.modules()
        tables: list[nn.Module] = [part for part in parts if isinstance(part, nn.Embedding)]
        chosen |= _requested("embeddings", tables, "an nn.Embedding")
    if config.output_layer:
        layers = [part for part in head if _is_linear(part) and part not in adapters]
        chosen |= _requested("output_layer", layers, "a linear layer that get_output_embeddings() returns")
    return [places for places in sharing.values() if not chosen.isdisjoint(places.values())]
