"""The torch.compile back end "imbrex".

It rewrites Dynamo's graph and returns that, so autograd records the fused operators as it would in eager
mode. Nothing is generated or compiled, and what no rule matches runs as `optimize` would run it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from imbrex._compile import clean, experts, fusions, idioms, layouts, packing, quantized, recomputation, routing
from imbrex._compile.blocks import mark_blocks
from imbrex._compile.rewrite import Rule, apply
from imbrex._eager.mode import new_mode, suspension
from imbrex._eager.options import prepare_first_use
from imbrex._runtime import counters
from imbrex._runtime.native import IS_OFF, native
from imbrex._torch_compat import mode_count, traced_modules

prepare_first_use()  # which changes nn.Module, and must not while Dynamo is tracing

# In this order: later rules match the calls that earlier ones write.
FIRST_RULES: list[Rule] = [
    idioms.conv1d,
    idioms.tanh_gelu,
    idioms.silu,
    idioms.rms_norm,
    idioms.rms_norm_weight,
    idioms.attention,
    idioms.attention_with_sinks,
    idioms.repeated_heads,
    fusions.lora,
]
# After quantised weights have been put in, which these have no kernels for.
LATER_RULES: list[Rule] = [
    fusions.rotary,
    fusions.rotary_by_halves,
    fusions.interleaved,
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


def compile_graph(module: GraphModule, is_block: bool = False) -> Callable[..., Any]:
    parts = [part for part in module.modules() if isinstance(part, GraphModule)]  # a checkpoint has its own
    fuses = not any(_is_transformed(part.graph) for part in parts)
    left, checkpointed = [], routing.checkpointed_graphs(module)
    for part in parts:
        if fuses:
            clean.share_sizes(part.graph)
            clean.drop_identities(part.graph)
            experts.take_grouped_products(part.graph)
            for rule in FIRST_RULES:
                apply(rule, part.graph)
            quantized.read_blocks(part.graph)
            for rule in LATER_RULES:
                apply(rule, part.graph)
            layouts.restore_layouts(part.graph)
            if is_block:
                packing.plan(part)
        last = recomputation.last_products(part.graph) if part in checkpointed else []
        left += routing.reroute(part.graph)
        for node in last:
            node.target = recomputation.without_result_when_repeated(node.target)
        part.graph.lint()
        part.recompile()

    def run(*args: Any) -> Any:
        forward = packing.forward_for(module, args)
        if not (counters.active or mode_count()):
            return forward(*args)
        for name, reason in left:
            counters.record_fallback(name, reason)
        steps = [*suspension(), new_mode()[1]] if counters.active else suspension()  # that mode only times
        return native.call_between(steps, forward, args, {})

    return run


def imbrex(module: GraphModule, example_inputs: Sequence[torch.Tensor], **ignored: Any) -> Callable[..., Any]:
    if IS_OFF:
        return module.forward
    for model in traced_modules():  # after a graph break, Dynamo does not look into a checkpoint
        mark_blocks(model, is_implied=True)
    return compile_graph(module)
