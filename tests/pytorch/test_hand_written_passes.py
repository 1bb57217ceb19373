"""Calls in another library's autograd.Function, as a chunked loss makes them."""

import sys

import pytest
import torch
from models import inside_a_function
from reference import assert_near, native
from torch import randn


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_into_given_memory(dtype, by_columns):
    a, b = (randn(40, 40) * (torch.rand(40, 1) < 0.5)).to(dtype), randn(40, 24).to(dtype)
    a, buffer, total = a.T if by_columns else a, torch.ones(40, 30, dtype=dtype), torch.ones(40, 24)
    with native("matmul"), torch.autocast("cpu"):
        inside_a_function(lambda a, b: torch.mm(a, b, out=buffer[:, :24]), a, b)
        inside_a_function(lambda a, b: total.addmm_(a.float(), b.float(), alpha=2), a, b)
    exact = a.double() @ b.double()
    torch.testing.assert_close(buffer, torch.cat([exact.to(dtype), buffer.new_ones(40, 6)], 1))
    torch.testing.assert_close(total, 1 + 2 * exact.float())


@pytest.mark.parametrize(
    "body",
    [
        lambda x: (x - x.amax(-1, keepdim=True)).exp().neg() / 3.0,
        lambda x: torch.where(x > 0, x, -x.tanh()).masked_fill(x[0] > 1, -torch.inf),
        lambda x: torch.zeros_like(x) + x.bfloat16()[:, 1:].float().sum(),
        lambda x: x.T.exp(),
        lambda x: x.bfloat16().masked_fill(x > 0, 1.0) - 1.0,
        lambda x: x[:, :1].masked_fill(x[:, :1] > 0, 2) - x.double(),
        lambda x: (x > 0).float() / (x < 0),
        lambda x: ~(torch.arange(2048) < x.argmax(1, keepdim=True)) == torch.ge(x, x[0]),
        lambda x: ~(x[:, 0] != x.T) & (x == x).T,
        lambda x: ~x.long(),
        lambda x: x.to(torch.bfloat16) + x.to(x.device).to(torch.float16).to(x),
        lambda x: x.T.to(torch.bfloat16),
        lambda x: torch.empty((2100, 2048), dtype=torch.bfloat16, device=x.device).copy_(x),
        lambda x: x[:70, :30].T.contiguous().T[..., None].sub(x.view(70, 30, -1)),
    ],
)
def test_large_results_from_the_pool_are_stocks(body):
    x = randn(2100, 2048)
    torch.testing.assert_close(inside_a_function(body, x), body(x), check_stride=True, equal_nan=True)


def test_by_default_a_result_is_filled_at_once_with_stocks_bits():
    def body(a, b):
        y = (a @ b - 90).exp()
        assert type(y) is torch.Tensor
        assert sys.getprofile() is None
        return y

    a, b = torch.randint(-2, 3, (2048, 4)).float(), torch.randint(-2, 3, (4, 2048)).float()
    assert torch.equal(inside_a_function(body, a, b), body(a, b))


@pytest.mark.parametrize("sizes", [(800, 8, 9000), (800, 9000, 3)])
def test_a_large_product_is_made_in_parts(sizes):
    a, b = randn(sizes[:2]) * (torch.rand(sizes[0], 1) < 0.5), randn(sizes[1:])
    with native("matmul"):
        got = inside_a_function(lambda a, b: torch.mm(a, b, out=torch.ones(sizes[::2])), a, b)
    assert_near(got, a @ b, a.double() @ b.double())
