"""Weights in MXFP4 and in bitsandbytes' formats, stacks of experts and tables are read as their makers read them."""

import bitsandbytes
import imbrex
import pytest
import strategies
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from imbrex._ops.loss import try_linear_cross_entropy
from imbrex._ops.quantized import quantized_linear, widened_weight
from imbrex._ops.quantized_embedding import quantized_embedding
from imbrex._ops.quantized_experts import quantized_grouped_mm
from imbrex._ops.quantized_format import FP4, MXFP4, NF4, stock_dequantize, to_blocks
from reference import assert_same_function, both_ways, native
from torch import randn
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def quantized(kind, *shape, block_size=64):
    """Returns the blocks, their scales and format, and the weight as the format's own library widens it."""
    *leading, inputs = shape
    if kind == MXFP4:
        blocks = torch.randint(256, (*leading, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(122, 128, blocks.shape[:-1], dtype=torch.uint8)
        as_stack = blocks.view(1, -1, *blocks.shape[-2:]), scales.view(1, -1, inputs // 32)
        return blocks, (scales, kind), convert_moe_packed_tensors(*as_stack, dtype=torch.float32).mT.reshape(shape)
    if kind in (NF4, FP4):
        codes, state = bitsandbytes.functional.quantize_4bit(randn(shape), blocksize=block_size, quant_type=kind)
        levels = state.code[torch.cat([codes >> 4, codes & 15], 1).flatten().long()]
        weight = levels * state.absmax.repeat_interleave(block_size)[: len(levels)]
        return codes.view(*leading, -1, 16), (state.absmax, kind), weight.view(shape)
    blocks = to_blocks(randn(shape).flatten(0, -2), kind).unflatten(0, leading)
    return blocks, (None, ""), stock_dequantize(blocks, inputs)


def relative_error(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


@given(
    st.data(),
    st.sampled_from([MXFP4, NF4, FP4]),
    st.sampled_from([32, 64, 256, 4096]),
    strategies.ragged,
    st.sampled_from([32, 64, 96, 544, 1056]),
    strategies.positive,
)
def test_products_in_other_formats(data, kind, block_size, rows, inputs, outputs):
    blocks, format, weight = quantized(kind, outputs, inputs, block_size=block_size)
    assert torch.equal(widened_weight(blocks, inputs, torch.float32, *format), weight)
    assert torch.equal(stock_dequantize(blocks, inputs, *format), weight)
    with native("linear"):
        assert_same_function(
            lambda x, bias: quantized_linear(x, blocks, inputs, bias, *format),
            lambda x, bias: F.linear(x, weight.to(x.dtype), bias),
            (data.draw(strategies.tensors((rows, inputs))), randn(outputs)),
            scale=inputs**0.5,
        )


@pytest.mark.parametrize(("precision", "allowed"), [("high", 3e-4), ("int8", 2e-2)])
@pytest.mark.parametrize("rows", [1, 2, 7, 30, 200])
@pytest.mark.parametrize(("kind", "block_size"), [(MXFP4, 32), (NF4, 64), (FP4, 256)])
def test_narrow_products_follow_a_change_of_the_scales(kind, block_size, rows, precision, allowed):
    def products():
        with imbrex.precision(precision):
            return both_ways(lambda x: quantized_linear(x, blocks, 608, None, scales, kind), [x])

    blocks, (scales, _), _ = quantized(kind, 203, 608, block_size=block_size)
    x = randn(rows, 608)
    for _ in range(2):
        expected = both_ways(lambda x: x @ stock_dequantize(blocks, 608, scales, kind).T, [x])
        for _ in range(3):  # The weight is kept from the second call on.
            assert max(map(relative_error, products(), expected)) < allowed
        scales.data.view(-1)[-40:] += 3


@pytest.mark.parametrize("precision", ["highest", "int8"])
def test_the_ends_of_the_range_of_an_mxfp4_scale(precision):
    blocks, (scales, _), _ = quantized(MXFP4, 64, 64)
    scales[3, 1], scales[4], scales[5], blocks[5] = 255, 0, 254, 0x11  # A code of 1 stands for a half.
    with imbrex.precision(precision):
        y = quantized_linear(torch.eye(1, 64), blocks, 64, None, scales, MXFP4)[0]
    assert y.isnan().nonzero().tolist() == [[3]]
    assert y[4].abs() <= 6 * 2.0**-127
    assert y[5].item() == pytest.approx(2.0**126, rel=1e-2)


def by_groups(x, weights, ends):
    parts = x.tensor_split(ends.tolist())
    products = [part @ weight.to(x.dtype).T for part, weight in zip(parts, weights, strict=False)]
    return torch.cat([*products, parts[-1] @ x.new_zeros(weights.shape[1:]).T])


@given(st.data(), st.sampled_from([4, 8, MXFP4]), st.lists(st.integers(0, 40), min_size=2, max_size=6), st.booleans())
def test_experts(data, kind, counts, is_transformed):
    inputs, outputs = 96 if kind == MXFP4 else data.draw(strategies.positive), data.draw(strategies.positive)
    blocks, format, weights = quantized(kind, len(counts) - 1, outputs, inputs)
    ends = torch.tensor(counts[:-1]).cumsum(0).int()  # The last rows belong to no expert.
    assert torch.equal(widened_weight(blocks, inputs, torch.float32, *format), weights)

    def ours(x):
        if is_transformed:  # No kernel takes that.
            return torch.func.jvp(lambda x: quantized_grouped_mm(x, blocks, inputs, ends, *format), (x,), (x,))[0]
        return quantized_grouped_mm(x, blocks, inputs, ends, *format)

    x = data.draw(strategies.tensors((sum(counts), inputs), expanded=False))
    with imbrex.profile() as profile:
        assert_same_function(ours, lambda x: by_groups(x, weights, ends), [x], scale=inputs**0.5)
    assert bool(profile.fallback["grouped_mm"]) == is_transformed


def test_experts_have_a_second_derivative_and_skip_those_without_rows():
    blocks, (scales, _), weights = quantized(MXFP4, 3, 20, 64)
    scales[1] = 255
    ends, x = torch.tensor([4, 4, 9]).int(), randn(9, 64, requires_grad=True)

    def second_derivative(y):
        return torch.autograd.grad(torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].square().sum(), x)[0]

    got = second_derivative(quantized_grouped_mm(x, blocks, 64, ends, scales, MXFP4))
    assert relative_error(got, second_derivative(by_groups(x, weights, ends))) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(("kind", "columns"), [(4, 50), (8, 1100), (MXFP4, 64)])
def test_rows_of_a_table(kind, columns, dtype):
    blocks, format, table = quantized(kind, 11, columns)
    for indices in torch.randint(11, (7, 5)).T, torch.tensor(10, dtype=torch.int32), torch.zeros(0, 3).long():
        assert torch.equal(quantized_embedding(indices, blocks, columns, dtype, *format), table[indices].to(dtype))
    for wrong in -1, 11:
        with pytest.raises(IndexError):
            quantized_embedding(torch.tensor([wrong]), blocks, columns, dtype, *format)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_loss_of_a_quantised_output_layer(reduction):
    (blocks, _, weight), target = quantized(4, 90, 40), torch.tensor([3, -100, 89, 0, 7])
    with native("linear_cross_entropy"):
        assert_same_function(
            lambda x, bias: try_linear_cross_entropy((x, blocks, bias), target, reduction=reduction),
            lambda x, bias: F.cross_entropy(F.linear(x, weight.to(x.dtype), bias), target, reduction=reduction),
            (randn(5, 40), randn(90)),
        )


@pytest.mark.parametrize(
    ("scales", "format", "message"),
    [
        (None, MXFP4, "scales of its own"),
        (torch.zeros(5, 1, dtype=torch.uint8), MXFP4, r"must have shape \[5, 2\]"),
        (torch.zeros(2, 5, dtype=torch.uint8).T, MXFP4, "contiguous"),
        (torch.zeros(4), NF4, "must have shape"),
        (torch.zeros(5, dtype=torch.bfloat16), NF4, "must be float32"),
        (torch.zeros(5), "af4", "must be one of"),
        (torch.zeros(5), "", "must have shape"),
    ],
)
def test_scales_that_do_not_fit_are_refused(scales, format, message):
    with pytest.raises(RuntimeError, match=message):
        quantized_linear(randn(3, 64), torch.zeros(5, 2, 16, dtype=torch.uint8), 64, None, scales, format)


@pytest.mark.parametrize("kind", [4, MXFP4])
def test_a_graph_widens_only_the_experts_and_rows_that_it_chooses(kind):
    def function(x, ends, indices):
        stack = widened_weight(blocks, 64, x.dtype, *format)
        rows = x + F.embedding(indices, widened_weight(table, 64, x.dtype))
        grouped = F.grouped_mm(rows, stack.mT.mT.transpose(-2, -1), offs=ends)
        return grouped + torch.bmm(x[:, None], stack.mT[indices])[:, 0]

    (blocks, format, _), (table, *_) = quantized(kind, 8, 32, 64), quantized(8, 8, 64)
    arguments = randn(3, 64).bfloat16(), torch.tensor([0, 1, 1, 1, 3, 3, 3, 3]).int(), torch.tensor([1, 4, 4])
    torch.compiler.reset()
    with native("grouped_mm", "embedding") as profile:
        got = both_ways(torch.compile(function, backend="imbrex", fullgraph=True), arguments)
    assert profile.native["dequantize"] == 1
    assert max(map(relative_error, got, both_ways(function, arguments))) < 1e-2
