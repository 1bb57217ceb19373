"""Finds what outlives a model's call, and so may be read where no tracker is watching."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._dispatch.operator import ImbrexFunction
from imbrex._fused_loss.lazy_logits import LazyLogits
from imbrex._padding.rows import Padding

_WIDE = (
    128  # A returned row this long, or as long as the hidden state, is taken for hidden states or vocabulary logits.
)


def returned(value: Any) -> list[Tensor]:
    """Returns the tensors in a model's output. One that is missed here counts as kept."""
    if isinstance(value, Mapping) or is_dataclass(value):
        value = list(value.values() if isinstance(value, Mapping) else getattr(value, "__dict__", {}).values())
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in returned(part)]
    return [value] if isinstance(value, Tensor) else []


def with_parents(tensor: Tensor) -> list[Tensor]:
    """Returns a tensor and, if it is lazy logits, those that it was derived from, since it keeps them."""
    parent = tensor.parent if isinstance(tensor, LazyLogits) else None
    return [tensor] if parent is None else [tensor, *with_parents(parent)]


def is_covered_by_promise(tensor: Tensor, differs: Tensor, padding: Padding, width: int) -> bool:
    """Says whether it has a wide row for each position, and differs from stock's only in the skipped ones."""
    is_skipped = padding.is_skipped
    if tensor.shape[:-1] not in (is_skipped.shape, (is_skipped.numel(),)) or tensor.shape[-1] < min(width, _WIDE):
        return False
    return not (differs.any(-1) & ~is_skipped.view(tensor.shape[:-1])).any()


def inputs_of_functions(outputs: list[Tensor], ends: list[Any], oldest: int) -> Iterator[Any]:
    """Gives the edges from other libraries' autograd.Functions, in the graph between `outputs` and the nodes `ends`.

    No node that matters has a number below `oldest`. A Function's backward pass may use an input that its forward pass
    never saw.
    """
    waiting: list[Any] = [output.grad_fn for output in outputs]
    seen = {None, *ends}
    while waiting:
        if (node := waiting.pop()) in seen or compat.node_number(node) < oldest:
            continue
        seen.add(node)
        waiting += [parent for parent, _ in node.next_functions]
        if isinstance(node, compat.PythonNode) and not issubclass(compat.function_of(node), ImbrexFunction):
            yield from () if compat.is_reentrant_checkpoint(node) else node.next_functions
