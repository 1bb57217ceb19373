"""Chooses the layers of a model that are quantised."""

from collections import Counter

from torch import Tensor, nn

from imbrex._dispatch.eligibility import FLOATS
from imbrex._graph.structure import repeated_blocks
from imbrex._quantize.layer import Quantized, is_finite
from imbrex._quantize.weight import QuantizedWeight


def _is_linear(module: nn.Module) -> bool:
    """Says whether a module is a linear layer, which may have its weight as [inputs, outputs], as GPT-2's do."""
    own = dict(module.named_parameters(recurse=False))
    if isinstance(module, nn.Linear):
        return "weight" in own
    if own.keys() != {"weight", "bias"} or next(module.children(), None) is not None:
        return False
    return own["weight"].dim() == 2 and own["weight"].shape[1:] == own["bias"].shape


def _adapters(model: nn.Module) -> set[nn.Module]:
    """Finds the adapters: the layers in a wrapper other than the one whose weight the wrapper shows as its own."""
    found: set[nn.Module] = set()
    for wrapper in model.modules():
        if next(wrapper.children(), None) is not None and (weight := getattr(wrapper, "weight", None)) is not None:
            found.update(part for part in wrapper.modules() if _is_linear(part) and part.weight is not weight)
    return found


def layers_to_quantize(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the linear layers in the blocks. Embeddings and heads lie outside, and PEFT may still train them."""
    inside = {part for block in list(repeated_blocks(model)) or [model] for part in block.modules()}
    head = getattr(model, "get_output_embeddings", lambda: None)()
    inside -= _adapters(model) | set(head.modules() if head is not None else ())
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if layer in inside and _is_linear(layer) and owners[id(layer.weight)] == 1
        if not isinstance(layer.weight, QuantizedWeight)
    }
    frozen = {name: layer for name, layer in layers.items() if not layer.weight.requires_grad}
    return frozen if frozen or any(isinstance(module, Quantized) for module in inside) else layers


def why_not_quantizable(weight: Tensor) -> str:
    if type(weight) not in (nn.Parameter, Tensor):
        return f"is a {type(weight).__name__}. Quantise before any other library wraps or shards it"
    if not weight.is_cpu or weight.dtype not in FLOATS:
        return f"is {weight.dtype} on {weight.device}, but must be float32, bfloat16 or float16 on the CPU"
    return "" if is_finite(weight) else "holds an infinity or NaN"
