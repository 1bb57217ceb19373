"""Makes it an error to ask for the gradient of a tensor that a traced block has put into a KV cache.

The graph's attention has read its own keys and values, so the cache's copies would get only a part of their gradient.
A gradient that just passes through them, as from a later chunk of a text, is right.
"""

import weakref
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from imbrex import _torch_compat as compat

_IS_CACHED = "imbrex: in a KV cache"  # It is a key in the metadata of such a tensor's autograd node.
_REFUSAL = "A tensor of a KV cache {}, which a traced block cannot give. Call imbrex.optimize with compile=False."


def _check_unwatched(cached: list[weakref.ref[Tensor]], gradients: Any) -> None:
    for reference in cached:
        if (tensor := reference()) is not None and (tensor.retains_grad or compat.hooks_of_tensor(tensor)):
            raise RuntimeError(_REFUSAL.format("has a hook or retains its gradient"))


@compat.never_compiled(nor_callees=True)
def _check_unasked(inputs: Iterable[Any]) -> None:
    with compat.without_overrides():
        for each in inputs:
            node: Any = each.node if isinstance(each, GradientEdge) else getattr(each, "grad_fn", None)
            if node is not None and _IS_CACHED in node.metadata:
                raise RuntimeError(_REFUSAL.format("is asked for its gradient"))


@cache
def _watch_inputs() -> None:
    """Begins to check the `inputs` of backward passes. No hook would run in a pass that cannot reach them."""
    compat.watch_backward_passes(_check_unasked)


def guard_cached(cached: list[Tensor], block_node: Any) -> None:
    """Guards the tensors that a cache has made from the results of a block's autograd node."""
    _watch_inputs()
    with compat.without_overrides():
        for tensor in cached:
            node: Any = tensor.grad_fn
            if node is not None:
                node.metadata[_IS_CACHED] = True
    block_node.register_prehook(partial(_check_unwatched, [*map(weakref.ref, cached)]))
