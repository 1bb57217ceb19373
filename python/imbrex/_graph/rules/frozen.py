"""Holds the rules for frozen linear layers that have low-rank adapters or quantised weights, on a CPU."""

from typing import Any, cast

import torch
from torch.fx import Graph, Node

from imbrex._graph.rules import replacements
from imbrex._graph.rules.fusions import activation_before
from imbrex._graph.rules.nodes import (
    dropout_arguments,
    either_order,
    equal,
    example,
    is_barrier,
    is_number,
    linear_arguments,
    match,
    shape,
)
from imbrex._graph.rules.rewrite import Rewrite, may_draw
from imbrex._ops.frozen_layers import MOST_LAYERS, Layer, flattened
from imbrex._runtime.target import is_gpu


def _are_frozen(*parameters: Node | None) -> bool:
    return not any(node is not None and example(node).requires_grad for node in parameters)


def _adapter(node: Any) -> tuple[Node, Node, Node, Any] | None:
    """Returns the input, weights and scale of `linear(linear(x, down), up) * scale`."""
    for update, scale in [(node, 1), *either_order(node, "mul")]:
        up = linear_arguments(update) if is_number(scale) else None
        down = up and linear_arguments(up.input)
        if down and up and down.bias is None and up.bias is None:
            return down.input, down.weight, up.weight, scale
    return None


def _converted(node: Node) -> Node | None:
    """Returns the tensor of which `node` is a copy in another floating-point type, on the same device."""
    arguments = match(node, "to", device=None, dtype=None) or match(node, "float")
    if not arguments or not example(node).is_floating_point():
        return None
    return arguments[0] if example(arguments[0]).device == example(node).device else None


def _is_cast_for(node: Node, x: Node, down: Node) -> bool:
    """Says whether it is a copy of `x` in float32 or in the adapter's type, for one reader."""
    return (
        _converted(node) is x and example(node).dtype in (torch.float32, example(down).dtype) and len(node.users) == 1
    )


def _as_it_is_used(total: Node, base: Node) -> Node:
    """A float32 adapter widens its sum with a 16-bit layer. Returns the node that rounds it again, or the sum."""
    if len(total.users) != 1:
        return total
    (user,) = total.users
    return user if _converted(user) is total and example(user).dtype == example(base).dtype else total


def lora(node: Node) -> Rewrite | None:
    """Matches a frozen linear layer plus a low-rank adapter. The adapter may see the input after dropout.

    For a layer of bitsandbytes', PEFT also clones the layer's result, and converts the adapter's.
    """
    for base, update in either_order(node, "add"):
        found, adapter = _frozen_layer((match(base, "clone") or [base])[0]), _adapter(_converted(update) or update)
        if not found or not adapter or found[1].down is not None:
            continue
        (x, layer), (dropped, down, up, scale), result = found, adapter, _as_it_is_used(node, base)
        if dropped is not x and _is_cast_for(dropped, x, down):
            dropped = x
        if equal(shape(base), shape(update)) and equal(shape(x), shape(dropped)) and not is_gpu(example(x).device):
            of_adapter = None if dropped is x else dropped, down, up, scale
            of_layer = layer.weight, layer.bias, example(result).dtype, layer.block_scales, layer.format
            return Rewrite(
                [result], replacements.lora, (x, *of_adapter, *of_layer), mixes_types=True, blocks=_blocks(layer)
            )
    return None


def _frozen_layer(node: Any) -> tuple[Any, Layer] | None:
    """Returns the input of a frozen layer of any kind, and its other arguments."""
    target = getattr(node, "target", None)
    if target is replacements.lora:
        x, dropped, down, up, scale, weight, bias, _, block_scales, format = node.args
        return x, Layer(weight, bias, down, up, scale, dropped, block_scales, format)
    if target is replacements.quantized_linear:
        x, weight, bias, _, block_scales, format = node.args
        return (x, Layer(weight, bias, block_scales=block_scales, format=format)) if _are_frozen(bias) else None
    found = linear_arguments(node)
    return (found.input, Layer(found.weight, found.bias)) if found and _are_frozen(found.weight, found.bias) else None


def _blocks(*layers: Layer) -> tuple[Node, ...]:
    """Returns the quantised weights, and the scales of those that have them apart."""
    quantized = [layer for layer in layers if example(layer.weight).dtype == torch.uint8]
    return tuple(node for layer in quantized for node in (layer.weight, layer.block_scales) if node is not None)


def _is_plain(layer: Layer) -> bool:
    """Says whether the rules for any linear layer serve it."""
    return layer.down is None and not _blocks(layer)


def _layers_on(x: Node) -> dict[Node, Layer]:
    return {user: found[1] for user in sorted(x.users) if (found := _frozen_layer(user)) and found[0] is x}


def _own_input_nodes(x: Node, dropped: Node | None) -> list[Node]:
    """Returns the dropout and the conversions that lead from `x` to `dropped`, in order, if nothing else does."""
    nodes: list[Node] = []
    while dropped is not None and dropped is not x:
        nodes.insert(0, dropped)
        dropout = dropout_arguments(dropped)
        dropped = dropout[0] if dropout and len(dropped.all_input_nodes) == 1 else _converted(dropped)
    return [] if dropped is None or any(len(node.all_input_nodes) > 1 for node in nodes) else nodes


def draw_masks_first(graph: Graph) -> None:
    """Moves adapters' dropout ahead of the first layer on its input, so that the layers can become one call there.

    Nothing moves past another call that draws random numbers, so each mask stays what it was.
    """
    for node in [node for node in graph.nodes if node.target is replacements.lora and node.args[1] is not None]:
        x, dropped = cast(tuple[Node, Node], node.args[:2])
        first = next(iter(_layers_on(x)))
        for moved in _own_input_nodes(x, dropped):
            passed = first
            while passed < moved and not (is_barrier(passed) or may_draw(passed)):
                passed = passed.next
            if passed is moved:
                first.prepend(moved)
            elif moved > first:
                break


def frozen_projections(node: Node) -> Rewrite | None:
    """Matches two or three frozen layers on one input, of which at least one has an adapter or a quantised weight."""
    if (found := _frozen_layer(node)) is None:
        return None
    (x, first), dtype = found, example(node).dtype
    # Autocast casts the input of a dense layer, and not that of a quantised one, so the two kinds stay apart.
    alike = [
        (user, layer)
        for user, layer in _layers_on(x).items()
        if user >= node and example(user).dtype == dtype and bool(_blocks(layer)) == bool(_blocks(first))
    ]
    users, layers = zip(*alike[:MOST_LAYERS], strict=True)
    if len(layers) < 2 or all(map(_is_plain, layers)):
        return None
    arguments = x, dtype, *flattened(layers)
    return Rewrite([*users], replacements.frozen_projections, arguments, mixes_types=True, blocks=_blocks(*layers))


def activated_frozen(node: Node) -> Rewrite | None:
    """Matches an activation or a gate before a layer that has an adapter or a quantised weight."""
    if (found := _frozen_layer(node)) is None or (activated := activation_before(found[0])) is None:
        return None
    _, layer = found
    if _is_plain(layer) or layer.dropped is not None:
        return None
    arguments = *activated, example(node).dtype, *layer
    return Rewrite([node], replacements.activated_frozen, arguments, mixes_types=True, blocks=_blocks(layer))
