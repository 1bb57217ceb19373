"""Holds the rules that join neighbouring operators into one."""

from itertools import product
from typing import Any

import torch
from torch.fx import Node

from imbrex._dispatch.eligibility import FLOATS
from imbrex._graph.rules import replacements
from imbrex._graph.rules.nodes import (
    dropout_arguments,
    either_order,
    equal,
    example,
    is_last_axis,
    is_tensor,
    linear_arguments,
    match,
    name_of,
    shape,
)
from imbrex._graph.rules.rewrite import Rewrite

_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "exp", "erf", "abs", "clamp"}


def _activation(node: Any) -> tuple[Node, str] | None:
    """Returns the input, and the function's name."""
    if gelu := match(node, "gelu", approximate="none"):
        return gelu[0], "gelu" if gelu[1] == "none" else "gelu_tanh"
    silu = match(node, "silu", inplace=False)
    return (silu[0], "silu") if silu and not silu[1] else None


def _is_half(node: Any, x: Node, second: bool) -> bool:
    """Says whether `node` is one half of `x`'s last axis, by slicing or by `chunk`."""
    item = match(node, "getitem", "input index")
    if item is None or not equal((*shape(node)[:-1], 2 * shape(node)[-1]), shape(x)):
        return False
    if chunks := match(item[0], "chunk", "input chunks", dim=0):
        return chunks[0] is x and chunks[1] == 2 and is_last_axis(chunks[2], x) and item[1] == int(second)
    if item[0] is not x or not isinstance(item[1], tuple) or len(item[1]) != 2 or item[1][0] is not Ellipsis:
        return False
    cut = item[1][1]
    return isinstance(cut, slice) and cut.step is None and (cut.stop is None if second else cut.start in (None, 0))


def _is_rotated_half(node: Any, x: Node) -> bool:
    joined = match(node, "cat", "tensors", dim=0)
    if joined is None or len(joined[0]) != 2 or not shape(x) or not is_last_axis(joined[1], x):
        return False
    negated = match(joined[0][0], "neg")
    return negated is not None and _is_half(negated[0], x, True) and _is_half(joined[0][1], x, False)


def _are_float32(*tables: Node) -> bool:
    """Under autocast, a rotary embedding's tables stay in float32 and widen its input."""
    return all(example(table).dtype == torch.float32 for table in tables)


def rotary(node: Node) -> Rewrite | None:
    """Matches `x * cos + cat((-second_half(x), first_half(x)), -1) * sin`, with tables that are not learned."""
    for straight, turned in either_order(node, "add"):
        for x, cos in either_order(straight, "mul"):
            for rotated, sin in either_order(turned, "mul"):
                fits = (
                    equal(shape(t)[-1:], shape(x)[-1:]) and is_tensor(t) and not example(t).requires_grad
                    for t in (cos, sin)
                )
                if equal(shape(x), shape(node)) and _is_rotated_half(rotated, x) and all(fits):
                    return Rewrite([node], replacements.rotary, (x, cos, sin), mixes_types=_are_float32(cos, sin))
    return None


def _turned_half(node: Any, name: str) -> list[tuple[Any, Any, Any, Any]]:
    """Returns the ways to read it as `a * cos`, plus or minus `b * sin`."""
    terms = match(node, name, "input other")
    return [(*first, *second) for first, second in product(*(either_order(term, "mul") for term in terms or [0, 0]))]


def rotary_by_halves(node: Node) -> Rewrite | None:
    """Matches `cat((a * cos - b * sin, b * cos + a * sin), -1)`, where a and b are the halves of x."""
    joined = match(node, "cat", "tensors", dim=0)
    if joined is None or len(joined[0]) != 2 or not shape(node) or not is_last_axis(joined[1], node):
        return None
    for a, cos, b, sin in _turned_half(joined[0][0], "sub"):
        x = a.args[0] if name_of(a) == "getitem" else None
        x = x.args[0] if x is not None and name_of(x) == "chunk" else x
        if x is None or (b, cos, a, sin) not in _turned_half(joined[0][1], "add") or not equal(shape(x), shape(node)):
            continue
        fits = (equal(shape(t)[-1:], shape(a)[-1:]) and not example(t).requires_grad for t in (cos, sin))
        if _is_half(a, x, False) and _is_half(b, x, True) and all(fits):
            return Rewrite([node], replacements.rotary_by_halves, (x, cos, sin), mixes_types=_are_float32(cos, sin))
    return None


def interleaved(node: Node) -> Rewrite | None:
    """Matches `x[..., ::2]` and `x[..., 1::2]`, whose gradients would each be spread over zeros."""
    cut = match(node, "getitem", "input index")
    if cut is None or cut[1] != (Ellipsis, slice(None, None, 2)):
        return None
    for odd in cut[0].users:
        if match(odd, "getitem", "input index") == [cut[0], (Ellipsis, slice(1, None, 2))]:
            is_only_read = all(name_of(user) in _ARITHMETIC for user in (*node.users, *odd.users))
            if is_only_read and equal(shape(node), shape(odd)):
                return Rewrite([node, odd], replacements.deinterleave, (cut[0],))
    return None


def gate(node: Node) -> Rewrite | None:
    """Matches `activation(x) * gain`: SwiGLU and GeGLU."""
    for activated, gain in either_order(node, "mul"):
        activation = _activation(activated)
        if activation and gain is not activated and is_tensor(gain) and equal(shape(gain), shape(activated)):
            return Rewrite([node], replacements.gate, (activation[0], gain, activation[1]))
    return None


def mlp(node: Node) -> Rewrite | None:
    """Matches `linear(activation(linear(x)))`."""
    if (second := linear_arguments(node)) is None or (activation := _activation(second.input)) is None:
        return None
    hidden, function = activation
    if (first := linear_arguments(hidden)) is None:
        return None
    return Rewrite([node], replacements.mlp, (*first, function, second.weight, second.bias), autocasts=True)


def activation_before(value: Node) -> tuple[Any, ...] | None:
    """Returns the input, the gain and the function's name, if `value` is the result of an activation or a gate."""
    if value.target is replacements.gate:
        return value.args
    activation = _activation(value)
    return activation and (activation[0], None, activation[1])


def activated_linear(node: Node) -> Rewrite | None:
    """Matches `linear(activation(x))` or `linear(gate(x, gain))`, so that the layer's input need not be saved."""
    if (layer := linear_arguments(node)) is None or (activated := activation_before(layer.input)) is None:
        return None
    return Rewrite([node], replacements.activated_linear, (*activated, layer.weight, layer.bias), autocasts=True)


def linear_activate(node: Node) -> Rewrite | None:
    """Matches `activation(linear(x))`."""
    if (activation := _activation(node)) is None:
        return None
    hidden, function = activation
    layer = linear_arguments(hidden)
    return layer and Rewrite([node], replacements.linear_activate, (*layer, function), autocasts=True)


def projections(node: Node) -> Rewrite | None:
    """Matches two or three linear layers on one input."""
    if (first := linear_arguments(node)) is None:
        return None
    layers = {user: linear_arguments(user) for user in sorted(first.input.users) if user >= node}
    found = [(user, layer) for user, layer in layers.items() if layer and layer.input is first.input][:3]
    if len(found) < 2:
        return None
    parameters = [parameter for _, layer in found for parameter in (layer.weight, layer.bias)]
    return Rewrite([user for user, _ in found], replacements.projections, (first.input, *parameters), autocasts=True)


def _is_one_axis(normalized_shape: Any) -> bool:
    return isinstance(normalized_shape, tuple | list) and len(normalized_shape) == 1


def _norm_arguments(node: Node) -> tuple[Any, ...] | None:
    """Returns the input, weight, bias and epsilon of a norm over the last axis, and whether it is centred."""
    if node.target is replacements.rms_norm:
        x, weight, eps = node.args
        return x, weight, None, eps, False
    if layer := match(node, "layer_norm", "input normalized_shape", weight=None, bias=None, eps=1e-5):
        x, normalized_shape, weight, bias, eps = layer
        return (x, weight, bias, eps, True) if _is_one_axis(normalized_shape) else None
    if rms := match(node, "rms_norm", "input normalized_shape", weight=None, eps=None):
        x, normalized_shape, weight, eps = rms
        return (x, weight, None, eps, False) if _is_one_axis(normalized_shape) else None
    return None


def add_norm(node: Node) -> Rewrite | None:
    """Matches `norm(dropout(x) + residual)`, with or without the dropout. The sum may have other uses."""
    if (norm := _norm_arguments(node)) is None:
        return None
    total, *options = norm
    if not (terms := either_order(total, "add")):
        return None
    (x, residual), p = terms[0], 0.0
    if not all(is_tensor(t) and example(t).dtype in FLOATS and equal(shape(t), shape(node)) for t in (x, residual)):
        return None
    for dropped, other in terms:
        if (dropout := dropout_arguments(dropped)) and len(dropped.users) == 1 and other is not dropped:
            (x, p), residual = dropout, other
    # Under autocast, a 16-bit branch joins a float32 residual. The fused call gives both its results the sum's type.
    keeps_type = example(node).dtype == example(total).dtype
    return Rewrite([node, total], replacements.add_norm, (x, p, residual, *options), mixes_types=keeps_type)
