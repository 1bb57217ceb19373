"""Rewrites a graph of Dynamo's in two steps: `fuse` joins calls into fused ones, and `lower` routes the others.

Nothing is generated or compiled. Autograd records the fused operators as it would in eager mode.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule

from imbrex import _torch_compat as compat
from imbrex._eager.mode import new_mode, suspension
from imbrex._graph import lowering
from imbrex._graph.rules import clean, experts, frozen, fusions, idioms, layouts, quantized
from imbrex._graph.rules.rewrite import Rule, apply
from imbrex._runtime import counters
from imbrex._runtime.native import native

# The order matters, since later rules match the calls that earlier ones write.
FIRST_RULES: list[Rule] = [
    idioms.conv1d,
    idioms.tanh_gelu,
    idioms.silu,
    idioms.rms_norm,
    idioms.rms_norm_weight,
    idioms.attention,
    idioms.attention_with_sinks,
    idioms.repeated_heads,
    idioms.repeated_heads_in_decoding,
    frozen.lora,
]
# These come after quantised weights have been put in. Only the rules for frozen layers match those.
LATER_RULES: list[Rule] = [
    fusions.rotary,
    fusions.rotary_by_halves,
    fusions.interleaved,
    fusions.gate,
    frozen.frozen_projections,
    frozen.activated_frozen,
    fusions.mlp,
    fusions.activated_linear,
    fusions.linear_activate,
    fusions.projections,
    fusions.add_norm,
]


def parts_of(module: GraphModule) -> list[GraphModule]:
    """Returns the module and those inside it. A checkpoint has one of its own."""
    return [part for part in module.modules() if isinstance(part, GraphModule)]


def is_transformed(graph: Graph) -> bool:
    """Fused operators have no rules for torch.func or forward-mode differentiation."""
    names = (f"{getattr(node.target, '__module__', '')}.{getattr(node.target, '__name__', '')}" for node in graph.nodes)
    return any("functorch" in name or "dual" in name for name in names)


def fuse(module: GraphModule, at_any_size: bool = False) -> None:
    graphs = [part.graph for part in parts_of(module)]
    for graph in graphs:
        clean.drop_questions(graph)
    for graph in () if any(map(is_transformed, graphs)) else graphs:
        clean.share_sizes(graph)
        clean.drop_identities(graph)
        experts.take_grouped_products(graph)
        quantized.open_products(graph)
        for rule in FIRST_RULES:
            apply(rule, graph, at_any_size=at_any_size)
        quantized.read_blocks(graph)
        frozen.draw_masks_first(graph)
        for rule in LATER_RULES:
            apply(rule, graph, at_any_size=at_any_size)
        layouts.restore_layouts(graph)


def copy_of(module: GraphModule) -> GraphModule:
    """Returns a copy whose nodes can be changed. It shares their example values."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    copy = GraphModule(module, graph)
    copy.meta.update(module.meta)
    for name, part in copy.named_children():
        if isinstance(part, GraphModule):
            setattr(copy, name, copy_of(part))
    return copy


class Lowered(NamedTuple):
    module: GraphModule
    left: list[tuple[str, str]]  # These calls stay stock's. Each has its name and the reason.


def lower(module: GraphModule, at_any_size: bool = False) -> Lowered:
    """Sends a graph's other calls to our kernels. It changes only the targets of nodes."""
    left = []
    for part in parts_of(module):
        left += lowering.reroute(part.graph, at_any_size)
        part.graph.lint()
        part.recompile()
    return Lowered(module, left)


def runner(module: GraphModule, left: list[tuple[str, str]]) -> Callable[..., Any]:
    """Returns a function that runs a lowered graph with no mode in its way."""

    def run(*args: Any) -> Any:
        if not (counters.is_listening() or compat.mode_count()):
            return module.forward(*args)
        for name, reason in left:
            counters.record_fallback(name, reason)
        steps = [*suspension(), *new_mode()[1]] if counters.active else suspension()  # That mode only times.
        return native.call_between(steps, module.forward, args, {})

    return run
