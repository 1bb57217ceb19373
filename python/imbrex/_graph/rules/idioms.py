"""Holds the rules that recognise an operator written out by hand, and write the stock call for it."""

import math
import operator
from typing import Any

import torch.nn.functional as F
from torch.fx import Node

from imbrex._graph.rules import replacements
from imbrex._graph.rules.nodes import (
    dropout_arguments,
    either_order,
    equal,
    example,
    is_last_axis,
    is_number,
    is_tensor,
    match,
    name_of,
    shape,
)
from imbrex._graph.rules.polynomial import factors, is_close, polynomial
from imbrex._graph.rules.rewrite import Rewrite

_RESHAPES = "view", "reshape"


def conv1d(node: Node) -> Rewrite | None:
    """Matches GPT-2's linear layer: `addmm(bias, x.view(-1, k), weight).view(..., n)`."""
    product = match(node.args[0], "addmm", "input mat1 mat2") if name_of(node) in _RESHAPES else None
    if product is None or name_of(product[1]) not in _RESHAPES:
        return None
    bias, x, weight = product[0], product[1].args[0], product[2]
    if not equal(shape(node), shape(x)[:-1] + shape(bias)) or not equal(shape(weight), shape(x)[-1:] + shape(bias)):
        return None
    with node.graph.inserting_before(node):
        transposed = node.graph.call_method("t", (weight,))
    transposed.meta["example_value"] = example(weight).t()
    # Autocast treats `linear` as it treats `addmm`. A `view` may change the type too, and then has to stay.
    keeps_types = all(example(view).dtype == example(view.args[0]).dtype for view in (node, product[1]))
    return Rewrite([node], F.linear, (x, transposed, bias), kept=(weight,), mixes_types=keeps_types)


def tanh_gelu(node: Node) -> Rewrite | None:
    """Matches `0.5 * x * (1 + tanh(c * (x + 0.044715 * x**3)))`, with the products and the cubic in any arrangement."""
    constant, tensors = factors(node)
    if constant != 0.5 or len(tensors) != 2:
        return None
    for x, gate in tensors, tensors[::-1]:
        for one, tanh in either_order(gate, "add"):
            inner, c = match(tanh, "tanh"), math.sqrt(2 / math.pi)
            if one == 1 and inner and is_close(polynomial(inner[0], x), [0, c, 0, 0.044715 * c]):
                return Rewrite([node], F.gelu, (x,), {"approximate": "tanh"})
    return None


def silu(node: Node) -> Rewrite | None:
    """Matches `x * sigmoid(x)`."""
    for x, gate in either_order(node, "mul"):
        if match(gate, "sigmoid") == [x]:
            return Rewrite([node], F.silu, (x,))
    return None


def rms_norm(node: Node) -> Rewrite | None:
    """Matches `x * rsqrt(mean(x**2, -1, keepdim=True) + eps)`, or the same with a division."""
    candidates = [(x, match(scale, "rsqrt")) for x, scale in either_order(node, "mul")]
    if quotient := match(node, "div", "input other"):
        candidates.append((quotient[0], match(quotient[1], "sqrt")))
    for x, root in candidates:
        for variance, eps in either_order(root[0], "add") if root else []:
            mean = match(variance, "mean", "input dim", keepdim=False)
            if not (mean and is_number(eps) and shape(x)):
                continue
            if is_last_axis(mean[1], x) and mean[2] is True and is_close(polynomial(mean[0], x), [0, 0, 1]):
                return Rewrite([node], replacements.rms_norm, (x, None, eps))
    return None


def rms_norm_weight(node: Node) -> Rewrite | None:
    """Matches `weight * rms_norm(x)`."""
    for normed, weight in either_order(node, "mul"):
        is_plain_norm = isinstance(normed, Node) and normed.target is replacements.rms_norm and normed.args[1] is None
        if is_plain_norm and equal(shape(weight), shape(normed)[-1:]):
            return Rewrite([node], replacements.rms_norm, (normed.args[0], weight, normed.args[2]))
    return None


def _scaled_product(node: Any) -> tuple[Node, Node, Any, Any] | None:
    """Returns the four operands of `query @ key_t * factor / divisor`."""
    if product := match(node, "matmul", "input other"):
        return (product[0], product[1], 1.0, 1.0) if min(len(shape(operand)) for operand in product) > 1 else None
    for scores, factor in either_order(node, "mul"):
        if is_number(factor) and (inner := _scaled_product(scores)) and inner[2] == 1.0:
            return inner[0], inner[1], factor, inner[3]
    quotient = match(node, "div", "input other")
    if quotient and is_number(quotient[1]) and (inner := _scaled_product(quotient[0])) and inner[3] == 1.0:
        return inner[0], inner[1], inner[2], quotient[1]
    return None


def _maskings(node: Node) -> list[tuple[Any, Any, Any]]:
    """Returns the ways to read `node` as scores, a bias that is added and flags that hide."""
    readings: list[tuple[Any, Any, Any]] = [(node, None, None)]
    sums = [*either_order(node, "add"), *either_order(node, "iadd")[:1]]
    readings += [(scores, bias, None) for scores, bias in sums if is_tensor(bias) and example(bias).is_floating_point()]
    if (filled := match(node, "masked_fill", "input mask value")) and filled[2] == -math.inf:
        readings.append((filled[0], None, filled[1]))
    return [reading for reading in readings if equal(shape(reading[0]), shape(node))]


def _with_summed_biases(node: Node) -> tuple[tuple[Any, ...], Node] | None:
    """Reads `node` as `product + first + second`. Returns the product's operands, and a new node for the sum."""
    for inner, second, _ in _maskings(node):
        for scores, first, _ in _maskings(inner) if second is not None else ():
            if first is None or not (product := _scaled_product(scores)):
                continue
            if example(first).dtype == example(second).dtype == example(node).dtype:
                with node.graph.inserting_before(node):
                    total = node.graph.call_function(operator.add, (first, second))
                total.meta["example_value"] = example(first) + example(second)
                return product, total
    return None


def attention(node: Node) -> Rewrite | None:
    """Matches `dropout(softmax(query @ key_t * scale + mask, -1)) @ value`, where nothing else wants the weights.

    The mask may come in two parts, as when one is a bias for relative positions.
    """
    mixing = match(node, "matmul", "input other")
    if mixing is None or len(shape(mixing[1])) < 2:
        return None
    weights, p = dropout_arguments(mixing[0]) or (mixing[0], 0.0)
    softmax = match(weights, "softmax", "input dim", _stacklevel=3, dtype=None)
    if softmax is None or not is_last_axis(softmax[1], weights):
        return None
    for scores, bias, hidden in _maskings(softmax[0]):
        if product := _scaled_product(scores):
            return Rewrite([node], replacements.attention, (*product, mixing[1], bias, hidden, p))
    if summed := _with_summed_biases(softmax[0]):
        product, bias = summed
        return Rewrite(
            [node], replacements.attention, (*product, mixing[1], bias, None, p), kept=tuple(bias.all_input_nodes)
        )
    return None


def _less_its_maximum(node: Any) -> Any:
    """Returns the x of `x - x.max(-1, keepdim=True).values`, which a softmax does not notice. Otherwise `node`."""
    if (difference := match(node, "sub", "input other")) and isinstance(top := difference[1], Node):
        is_values = top.target in (getattr, operator.getitem) and top.args[1] in ("values", 0)
        largest = match(top.args[0], "max", "input dim", keepdim=False) if is_values else None
        if largest and largest[0] is difference[0] and is_last_axis(largest[1], node) and largest[2] is True:
            return difference[0]
    return node


def attention_with_sinks(node: Node) -> Rewrite | None:
    """Matches `softmax(cat((query @ key_t * scale + mask, sinks), -1), -1)[..., :-1] @ value`."""
    mixing = match(node, "matmul", "input other")
    cut = mixing and match(mixing[0], "getitem", "input index")
    if not mixing or not cut or cut[1] != (Ellipsis, slice(None, -1)) or len(shape(mixing[1])) < 2:
        return None
    softmax = match(cut[0], "softmax", "input dim", _stacklevel=3, dtype=None)
    joined = softmax and match(_less_its_maximum(softmax[0]), "cat", "tensors", dim=0)
    if (
        not softmax
        or not joined
        or len(joined[0]) != 2
        or not all(is_last_axis(d[1], cut[0]) for d in (softmax, joined))
    ):
        return None
    for scores, bias, hidden in _maskings(joined[0][0]):
        product, sinks = _scaled_product(scores), joined[0][1]
        if product and hidden is None and product[2] != 0 and equal(shape(sinks), (*shape(product[0])[:-1], 1)):
            return Rewrite([node], replacements.attention_with_sinks, (*product, mixing[1], bias, sinks))
    return None


def _unrepeated(node: Any) -> Node | None:
    """Returns `heads` from `heads[:, :, None].expand(b, h, n, t, d).reshape(b, h * n, t, d)`."""
    expanded = node.args[0] if name_of(node) == "reshape" else None
    widened = expanded.args[0] if expanded is not None and name_of(expanded) == "expand" else None
    if widened is None or expanded is None or len(shape(widened.args[0] if widened.args else None)) != 4:
        return None
    heads, index = widened.args[0], widened.args[-1]
    parts = [part for part in index if part is not None] if isinstance(index, tuple) else [None]
    adds_an_axis = name_of(widened) == "unsqueeze" or (
        name_of(widened) == "getitem" and set(map(repr, parts)) <= _WHOLE
    )
    b, h, t, d = shape(heads)
    if not adds_an_axis or not equal(shape(widened), (b, h, 1, t, d)) or len(shape(expanded)) != 5:
        return None
    n = shape(expanded)[2]
    return heads if equal(shape(expanded), (b, h, n, t, d)) and equal(shape(node), (b, h * n, t, d)) else None


_WHOLE = {repr(slice(None)), repr(Ellipsis)}


def _both_unrepeated(key: Any, value: Any) -> tuple[Node, Node] | None:
    """Returns the keys and values from before they were repeated, if those have the same heads."""
    key, value = _unrepeated(key), _unrepeated(value)
    return None if key is None or value is None or not equal(shape(key)[:2], shape(value)[:2]) else (key, value)


def repeated_heads(node: Node) -> Rewrite | None:
    """Matches attention on keys and values that were copied for each query head of their group."""
    options = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}
    arguments = match(node, "scaled_dot_product_attention", "query key value", **options)
    if arguments is None or not equal(shape(arguments[0])[-3:-2], shape(arguments[1])[-3:-2]):
        return None
    if (originals := _both_unrepeated(*arguments[1:3])) is None:
        return None
    options = dict(zip(options, arguments[3:], strict=True)) | {"enable_gqa": True}
    return Rewrite([node], F.scaled_dot_product_attention, (arguments[0], *originals), options, mixes_types=True)


def repeated_heads_in_decoding(node: Node) -> Rewrite | None:
    """Matches the same in attention that was written by hand, where it would copy a whole KV cache for one query."""
    arguments: Any = node.args
    has_sinks = node.target is replacements.attention_with_sinks
    if not (has_sinks or (node.target is replacements.attention and arguments[6:] == (None, 0))):
        return None
    query, key_t, factor, divisor, value, bias, sinks = arguments[:7]
    swapped = match(key_t, "transpose", "input dim0 dim1")
    if example(node).requires_grad or not swapped or {swapped[1] % 4, swapped[2] % 4} != {2, 3}:
        return None
    if not equal(shape(query)[:3], (*shape(swapped[0])[:2], 1)):
        return None
    if (originals := _both_unrepeated(swapped[0], value)) is None:
        return None
    key, value = originals
    return Rewrite([node], replacements.grouped_decoding, (query, key, factor, divisor, value, bias, sinks))
