"""Finds a model's repeated blocks by its structure alone."""

from collections import Counter
from collections.abc import Iterator

from torch import nn


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that have submodules, and stand in a list of their kind."""
    children = list(module.children())
    kinds = Counter(map(type, children))
    for child in children:
        is_list = isinstance(module, nn.ModuleList) or (isinstance(module, nn.Sequential) and kinds[type(child)] > 1)
        is_stage = isinstance(child, nn.ModuleList | nn.ModuleDict) or any(
            isinstance(part, nn.ModuleList | nn.Sequential) and _holds_like_blocks(part) for part in child.children()
        )
        if is_list and not is_stage and next(child.children(), None) is not None:
            yield child
        else:
            yield from repeated_blocks(child)


def places_in_lists(model: nn.Module) -> dict[nn.Module, int]:
    """Says how many modules come before each one among its parent's."""
    return {child: place for parent in model.modules() for place, child in enumerate(parent.children())}


def _holds_like_blocks(container: nn.Module) -> bool:
    """Says whether it repeats one block, as a hierarchical model's stage does. Experts have no norm, so fail this."""
    blocks = [child for child in container.children() if any(p.dim() == 1 for p in child.parameters())]
    return len(blocks) > 1 and len(set(map(type, blocks))) == 1 and len(list(blocks[0].children())) > 2
