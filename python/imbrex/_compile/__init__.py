"""The torch.compile back end "imbrex".

It rewrites Dynamo's graph and returns that, so autograd records the fused operators as it would in eager
mode. Nothing is generated or compiled, and what no rule matches runs as `optimize` would run it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from imbrex._compile import clean, fusions, idioms, routing
from imbrex._compile.rewrite import Rule, apply
from imbrex._runtime.native import IS_OFF

# In this order: later rules match the calls that earlier ones write.
RULES: list[Rule] = [
    idioms.conv1d,
    idioms.tanh_gelu,
    idioms.silu,
    idioms.rms_norm,
    idioms.rms_norm_weight,
    idioms.attention,
    idioms.repeated_heads,
    fusions.rotary,
    fusions.gate,
    fusions.mlp,
    fusions.activated_linear,
    fusions.linear_activate,
    fusions.projections,
    fusions.add_norm,
]


def _is_transformed(graph: Graph) -> bool:
    """Fused operators have no rules for torch.func or forward-mode differentiation."""
    names = (f"{getattr(node.target, '__module__', '')}.{getattr(node.target, '__name__', '')}" for node in graph.nodes)
    return any("functorch" in name or "dual" in name for name in names)


def imbrex(module: GraphModule, example_inputs: Sequence[torch.Tensor], **ignored: Any) -> Callable[..., Any]:
    if IS_OFF:
        return module.forward
    parts = [part for part in module.modules() if isinstance(part, GraphModule)]  # a checkpoint has its own
    fuses = not any(_is_transformed(part.graph) for part in parts)
    for part in parts:
        if fuses:
            clean.share_sizes(part.graph)
            clean.drop_identities(part.graph)
            for rule in RULES:
                apply(rule, part.graph)
        routing.reroute(part.graph)
        part.graph.lint()
        part.recompile()
    return lambda *args: module.forward(*args)
