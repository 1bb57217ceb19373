"""Frozen layers on one input, with or without adapters, against float64."""

import imbrex
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from imbrex._dispatch.run import Run
from imbrex._graph.rules import replacements
from imbrex._ops.frozen_layers import Layer, flattened
from imbrex._ops.quantized_format import stock_dequantize, to_blocks
from reference import assert_near, both_ways
from strategies import tensors
from torch import bfloat16, empty, float16, float32, randn

FUNCTIONS = {"silu": F.silu, "gelu": F.gelu}


def by_stock(x, layers):
    results = []
    for weight, bias, down, up, scale, dropped, *_ in layers:
        weight = stock_dequantize(weight, x.shape[-1]) if weight.dtype == torch.uint8 else weight
        out = F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
        if down is not None:
            out = out + scale * F.linear(F.linear((x if dropped is None else dropped).to(down.dtype), down), up)
        results.append(out.to(x.dtype))
    return results


def by_imbrex(x, layers):
    return replacements.frozen_projections(x, x.dtype, *flattened(layers))


def results_and_gradients(compute, inputs, layers, upstream):
    """`compute(*inputs, layers)` returns a list. The tensors of the adapters are differentiated too."""
    trained = [tensor for layer in layers for tensor in (layer.down, layer.up, layer.dropped)]

    def joined(*args):
        own = args[len(inputs) :]
        fields = [dict(zip(("down", "up", "dropped"), own[3 * i :], strict=False)) for i in range(len(layers))]
        replaced = [layer._replace(**each) for layer, each in zip(layers, fields, strict=True)]
        return torch.cat(list(compute(*args[: len(inputs)], replaced)), -1)

    return both_ways(joined, [*inputs, *trained], upstream=upstream)


def assert_as_stock(ours, stock, inputs, layers, upstream, scale=0.0):
    def doubled(tensor):
        return tensor.double() if torch.is_tensor(tensor) and tensor.is_floating_point() else tensor

    exact = [*map(doubled, inputs)], [Layer(*map(doubled, layer)) for layer in layers], upstream.double()
    each = [results_and_gradients(compute, inputs, layers, upstream) for compute in (ours, stock)]
    for got, usual, wanted in zip(*each, results_and_gradients(stock, *exact), strict=True):
        assert_near(got, usual, wanted, scale)


def adapted(inputs, outputs, rank=16, dtype=float32, bits=None):
    weight = randn(outputs, inputs).to(dtype)
    adapter = (randn(rank, inputs), randn(outputs, rank) / 4, 0.5) if rank else ()
    return Layer(to_blocks(weight, bits) if bits else weight, randn(outputs).to(dtype), *adapter)


@given(st.data())
def test_any_sizes_and_strides(data):
    rows, features = data.draw(st.lists(st.integers(0, 9), max_size=2)), data.draw(st.integers(1, 70))
    x, layers = data.draw(tensors((*rows, features))), []
    for _ in range(data.draw(st.integers(1, 3))):
        outputs, rank = data.draw(st.integers(1, 70)), data.draw(st.integers(0, 19))
        layer = Layer(data.draw(tensors((outputs, features))), data.draw(st.none() | tensors((outputs,))))
        if rank:
            down, up = data.draw(tensors((rank, features))), data.draw(tensors((outputs, rank)))
            layer = layer._replace(down=down, up=up, scale=0.3, dropped=data.draw(st.none() | tensors(x.shape)))
        layers.append(layer)
    upstream = data.draw(tensors((*rows, sum(len(layer.weight) for layer in layers))))
    assert_as_stock(by_imbrex, by_stock, [x], layers, upstream, scale=30.0)


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("dtype", [float32, bfloat16, float16])
def test_long_rows_in_each_type_with_padding(dtype, bits):
    """The second layer's gradient has live rows that the first one's lacks."""
    layers = [adapted(700, 210, 16, dtype, bits), adapted(700, 50, 0, dtype, bits), adapted(700, 660, 5, dtype, bits)]
    upstream = randn(150, 920).to(dtype)
    upstream[100:], upstream[70:, :210] = 0, 0
    assert_as_stock(by_imbrex, by_stock, [randn(150, 700).to(dtype) / 8], layers, upstream)


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize(("function", "has_gain"), [("silu", True), ("gelu", False)])
@pytest.mark.parametrize(("rank", "dtype", "bits"), [(8, float32, None), (8, bfloat16, 4), (0, float32, 8)])
def test_an_activation_before_the_layer(function, has_gain, rank, dtype, bits, precision):
    def ours(x, gain, layers):
        with imbrex.precision(precision):
            return [replacements.activated_frozen(x, gain, function, dtype, *layers[0])]

    def stock(x, gain, layers):
        return by_stock(FUNCTIONS[function](x) if gain is None else FUNCTIONS[function](x) * gain, layers)

    x, gain, upstream = randn(2, 20, 90).to(dtype), randn(2, 20, 90).to(dtype), randn(2, 20, 33).to(dtype)
    upstream[1, 5:] = 0
    assert_as_stock(ours, stock, [x, gain if has_gain else None], [adapted(90, 33, rank, dtype, bits)], upstream)


def test_the_bits_depend_neither_on_the_threads_nor_on_the_neighbours():
    x, layers, upstream = randn(203, 700), [adapted(700, 300), adapted(700, 100, 7)], randn(203, 400)
    results = []
    for threads in 1, 3:
        torch.set_num_threads(threads)
        results.append(results_and_gradients(by_imbrex, [x], layers, upstream))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert torch.equal(results[0][0], torch.cat([by_imbrex(x, [layer])[0] for layer in layers], -1))


@pytest.mark.parametrize(("rows", "rank"), [(1, 8), (3, 64), (16, 13), (2, 65)])
@pytest.mark.parametrize(("dtype", "bits"), [(float32, None), (bfloat16, None), (float32, 4)])
def test_the_few_rows_of_decoding(rows, rank, dtype, bits):
    layers = [adapted(200, 330, rank, dtype, bits), adapted(200, 70, 0, dtype, bits), adapted(200, 99, 8, dtype, bits)]
    x = randn(rows, 200).to(dtype) / 8
    assert_as_stock(by_imbrex, by_stock, [x], layers, randn(rows, 499).to(dtype))
    with imbrex.precision("int8"):
        untrained = [layer if layer.up is None else layer._replace(up=layer.up * 0) for layer in layers]
        bare = [Layer(layer.weight, layer.bias) for layer in layers]
        torch.testing.assert_close(by_imbrex(x, untrained), by_imbrex(x, bare), rtol=0, atol=0)


def test_a_result_requires_a_gradient_only_if_stocks_would():
    trained = adapted(8, 5)
    trained.up.requires_grad_()
    assert [out.requires_grad for out in by_imbrex(randn(3, 8), [trained, adapted(8, 6, 0)])] == [True, False]


def test_a_result_that_is_not_used_adds_nothing():
    x, layers = randn(3, 8, requires_grad=True), [adapted(8, 5), adapted(8, 6)]
    downs = [layer.down.requires_grad_() for layer in layers]
    ours, stock = (
        torch.autograd.grad(compute(x, layers)[1].sum(), [x, *downs], allow_unused=True)
        for compute in (by_imbrex, by_stock)
    )
    torch.testing.assert_close(ours, stock, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": []}, "scales must be as long as weights"),
        ({"ups": [None]}, "ups must have a tensor for each of downs"),
        ({"ups": [randn(5, 3)]}, "up"),
        ({"hiddens": [empty(4, 2, dtype=bfloat16)]}, "hidden must be contiguous, and in float32"),
        ({"douts": [randn(3, 5)]}, "input"),
        ({"input": None}, "input is needed for ddown"),
        ({"function": "silu"}, "an activation needs input and dinput"),
        ({"dups": [None]}, "an adapter and its gradients come together"),
    ],
)
def test_the_backward_pass_names_a_wrong_argument(changes, message):
    layer = {"weights": [randn(5, 8)], "downs": [randn(2, 8)], "ups": [randn(5, 2)], "scales": [1.0]}
    others = {"input": randn(4, 8), "hiddens": [randn(4, 2)], "douts": [randn(4, 5)]}
    with pytest.raises(RuntimeError, match=message):
        Run(float32)(
            "frozen_layers_backward", **layer | others | {"ddowns": [empty(2, 8)], "dups": [empty(5, 2)]} | changes
        )
