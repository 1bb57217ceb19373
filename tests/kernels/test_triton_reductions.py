"""Triton's reductions, scans and sorts."""

import itertools
import math
import operator

import pytest
import torch
import triton
import triton.language as tl
import triton_cases
from marks import slow

pytestmark = pytest.mark.usefixtures("triton_on_imbrex")


@pytest.mark.parametrize("axis", range(3))
def test_scans_and_reductions_with_a_users_function(axis):
    triton_cases.assert_scan_and_reduction(axis)


@triton.jit(noinline=True)
def add_in_a_call(a, b):
    return a + b


@triton.jit
def add(a, b):
    return add_in_a_call(a, b)


@triton.jit
def sums(x, totals, own_totals, running, SHAPE: tl.constexpr, AXIS: tl.constexpr):
    at = tl.reshape(tl.arange(0, SHAPE[0] * SHAPE[1]), SHAPE)
    values, lines = tl.load(x + at), tl.arange(0, SHAPE[1 - AXIS])
    tl.store(totals + lines, tl.sum(values, AXIS))
    tl.store(own_totals + lines, tl.reduce(values, AXIS, add))
    tl.store(running + at, tl.associative_scan(values, AXIS, add))


@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [
        (torch.bfloat16, (1024, 16), 0),
        slow(torch.bfloat16, (2, 65536), 1),
        slow(torch.float16, (16384, 2), 0),
        slow(torch.float16, (4, 32768), 1),
    ],
)
def test_a_sum_of_narrow_floats_is_rounded_once(dtype, shape, axis):
    x = torch.rand(shape).to(dtype)
    expected = x.double().sum(axis), x.double().sum(axis), x.double().cumsum(axis)
    sums[(1,)](x, *(found := [torch.empty_like(each) for each in expected]), shape, axis)
    torch.testing.assert_close(tuple(found), expected, rtol=0.51 * torch.finfo(dtype).eps, atol=0)


@triton.jit
def xor_of_bits(a, b):
    return (a.to(tl.int16, bitcast=True) ^ b.to(tl.int16, bitcast=True)).to(a.dtype, bitcast=True)


@triton.jit
def add_and_round(a, wide_a, b, wide_b):
    return a + b, tl.maximum(wide_a, wide_b).to(tl.bfloat16).to(tl.float32)


@triton.jit
def exact_combinations(x, wide, out):
    at = tl.arange(0, 64)
    tl.store(x + at, tl.associative_scan(tl.load(x + at), 0, xor_of_bits))
    tl.store(out, tl.reduce((tl.full((64,), 1, tl.bfloat16), tl.load(wide + at)), 0, add_and_round)[1])
    tl.store(out + 1 + tl.arange(0, 1), tl.topk(tl.where(at == 3, float("nan"), tl.load(wide + at)), 1))


def test_what_does_not_round_a_partial_result_stays_as_it_is_written():
    bits, wide = torch.randint(-(2**15), 2**15, (64,), dtype=torch.int16), torch.full((64,), 1.001)
    expected = list(itertools.accumulate(bits.tolist(), operator.xor))
    exact_combinations[(1,)](bits.view(torch.float16), wide, out := torch.empty(2))
    assert bits.tolist() == expected
    assert out.tolist() == [1, wide[0]]


@triton.jit
def sorts(x, rising, falling, largest, LENGTH: tl.constexpr, COUNT: tl.constexpr):
    at = tl.reshape(tl.arange(0, 2 * LENGTH), (2, LENGTH))
    values = tl.load(x + at)
    tl.store(rising + at, tl.sort(values))
    tl.store(falling + at, tl.sort(values, descending=True))
    tl.store(largest + tl.reshape(tl.arange(0, 2 * COUNT), (2, COUNT)), tl.topk(values, COUNT))


@pytest.mark.parametrize(
    ("dtype", "length", "count"),
    [
        (torch.float32, 1024, 8),
        slow(torch.bfloat16, 256, 64),
        slow(torch.float64, 2, 2),
        slow(torch.uint8, 64, 2),
        slow(torch.int64, 32, 16),
    ],
)
def test_sorting(dtype, length, count):
    x = (torch.randn(2, length) * 100).to(dtype)
    if dtype.is_floating_point:
        x[0, :2] = torch.tensor([math.inf, -math.inf])
    expected = x.sort().values, x.sort(descending=True).values, x.topk(count).values
    source = sorts[(1,)](x, *(found := [torch.empty_like(each) for each in expected]), length, count).asm["cpp"]
    torch.testing.assert_close(tuple(found), expected, rtol=0, atol=0)
    assert source.count("tl::sort<") == 3
