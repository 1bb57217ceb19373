"""`tl.dot` and `tl.dot_scaled` give exact sums in every type and layout."""

import math

import pytest
import torch
import triton
import triton.language as tl
import triton_cases
from marks import slow

pytestmark = pytest.mark.usefixtures("triton_on_imbrex")


@pytest.mark.parametrize(
    ("dtype", "sum_type", "turned", "tile"),
    [
        (torch.float32, torch.float32, "", (64, 128, 32)),
        (torch.float32, torch.float32, "ab", (16, 8, 4)),
        (torch.bfloat16, torch.float32, "b", (32, 32, 32)),
        slow(torch.bfloat16, torch.float32, "a", (64, 64, 16)),
        slow(torch.bfloat16, torch.float32, "ab", (2, 8, 4)),
        slow(torch.float16, torch.float16, "a", (16, 16, 16)),
        slow(torch.float8_e4m3fn, torch.float32, "b", (32, 16, 32)),
        slow(torch.float64, torch.float64, "b", (16, 16, 16)),
        slow(torch.int8, torch.int32, "ab", (16, 32, 64)),
        slow(torch.int8, torch.int32, "b", (1, 128, 16)),
        slow(torch.int8, torch.int32, "", (4, 4, 2048)),
        (torch.int8, torch.int32, "", (16, 16, 2048)),
    ],
)
def test_products(dtype, sum_type, turned, tile):
    triton_cases.assert_product(dtype, sum_type, turned, tile)


@triton.jit
def one_product(a, b, c, K: tl.constexpr):
    left, right = block_of(a, (K, 1), 32, K), block_of(b, (32, 1), K, 32)
    tl.store(c + tl.reshape(tl.arange(0, 1024), (32, 32)), tl.dot(left, right))


@pytest.mark.parametrize("size_k", [16, slow(64)])
def test_a_subnormal_factor_counts(size_k):
    for side in range(2):
        for line, step in (0, 0), (31, size_k - 1), (17, 5):
            factors = [torch.zeros(32, size_k), torch.randint(-8, 8, (32, size_k)) * 2.0**120]
            factors[0][line, step] = -(2.0**-133)
            a, b = factors[side].bfloat16(), factors[1 - side].T.contiguous().bfloat16()
            one_product[(1,)](a, b, c := torch.empty(32, 32), size_k)
            assert c.any()
            assert torch.equal(c.double(), a.double() @ b.double())


@triton.jit
def powers(a, b, c, steps):
    """The left factor is the same in each iteration, and the right one is the last result."""
    at = tl.reshape(tl.arange(0, 2048), (2, 32, 32))
    left, right = tl.trans(tl.load(a + at)), tl.load(b + at)
    for _ in range(steps):
        right = tl.dot(left, right).to(right.dtype)
    tl.store(c + at, right)


@pytest.mark.parametrize("dtype", [slow(torch.float32), torch.bfloat16, slow(torch.int8)])
def test_a_factor_that_a_loop_does_not_change_is_packed_before_it(dtype):
    a = torch.stack([torch.eye(32)[torch.randperm(32)] for _ in range(2)])
    b = torch.randint(-100, 100, a.shape).float()
    for steps in 0, 3:
        source = powers[(1,)](a.to(dtype), b.to(dtype), c := torch.empty_like(b), steps).asm["cpp"]
        assert torch.equal(c, a.mT.matrix_power(steps) @ b)
    assert source.index("transpose<" if dtype == torch.float32 else "pack_left") < source.index("< steps")


FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "bf16": torch.bfloat16, "fp16": torch.float16}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


def factor_of(format, lines, size_k):
    """Returns a row of codes for each line, and the numbers that they stand for."""
    if format != "e2m1":
        codes = torch.randn(lines, size_k).to(FORMATS[format])
        return codes, codes.double()
    codes = torch.randint(16, (lines, size_k))
    return (codes[:, ::2] | codes[:, 1::2] << 4).byte(), E2M1[codes]


@triton.jit
def block_of(x, strides, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.load(x + tl.arange(0, ROWS)[:, None] * strides[0] + tl.arange(0, COLUMNS)[None, :] * strides[1])


@triton.jit
def scaled(a, b, a_scales, b_scales, c, strides, A: tl.constexpr, B: tl.constexpr):
    left = block_of(a, strides[0], 16, 64 if A == "e2m1" else 128)
    right = block_of(b, strides[1], 64 if B == "e2m1" else 128, 32)
    left_scales = None if a_scales is None else block_of(a_scales, (4, 1), 16, 4)
    right_scales = None if b_scales is None else block_of(b_scales, (4, 1), 32, 4)
    total = tl.dot_scaled(left, left_scales, A, right, right_scales, B, block_of(c, (32, 1), 16, 32))
    tl.store(c + tl.reshape(tl.arange(0, 512), (16, 32)), total)


@pytest.mark.parametrize(
    ("left", "right", "is_turned"),
    [
        ("e2m1", "e4m3", True),
        slow("e2m1", "e2m1", False),
        slow("e5m2", "e2m1", True),
        slow("bf16", "e2m1", False),
        slow("e4m3", "fp16", True),
    ],
)
def test_scaled_products(left, right, is_turned):
    (a, a_values), (b, b_values) = factor_of(left, 16, 128), factor_of(right, 32, 128)
    scales = []
    for format, values in (left, a_values), (right, b_values):
        scales.append(None if "16" in format else torch.randint(120, 135, (len(values), 4), dtype=torch.uint8))
        if scales[-1] is not None:
            scales[-1][3, 1] = 255  # That code is NaN.
            values *= (scales[-1].double() - 127).exp2().where(scales[-1] != 255, math.nan).repeat_interleave(32, 1)
    b, c = b.T if is_turned else b.T.contiguous(), torch.randn(16, 32)
    expected, magnitude = c + a_values @ b_values.T, c.abs() + a_values.abs() @ b_values.abs().T
    scaled[(1,)](a, b, *scales, c, (a.stride(), b.stride()), left, right)
    torch.testing.assert_close(c / magnitude.nan_to_num(1), expected / magnitude, rtol=0, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize(("left", "right"), [("e2m1", "e4m3"), slow("e5m2", "e2m1"), slow("e2m1", "e2m1")])
def test_the_scales_of_one_factor_may_make_up_for_those_of_the_other(left, right):
    for groups in [0, 254, 3, 127], [254, 0, 127, 127], [127, 127, 127, 6], [250, 127, 127, 127]:
        (a, a_values), (b, b_values) = factor_of(left, 16, 128), factor_of(right, 32, 128)
        a_scales, b_scales = (
            torch.tensor(groups).repeat(16, 1).byte(),
            (254 - torch.tensor(groups)).repeat(32, 1).byte(),
        )
        c = torch.randn(16, 32)
        expected = c + a_values @ b_values.T
        scaled[(1,)](a, b.T, a_scales, b_scales, c, (a.stride(), b.T.stride()), left, right)
        torch.testing.assert_close(c.double(), expected, rtol=1e-6, atol=1e-5)
