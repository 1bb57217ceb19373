"""Calls in another library's autograd.Function, as a chunked loss makes them."""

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


@pytest.mark.parametrize("sizes", [(800, 8, 9000), (800, 9000, 3)])
def test_a_large_product_is_made_in_parts(sizes):
    a, b = randn(sizes[:2]) * (torch.rand(sizes[0], 1) < 0.5), randn(sizes[1:])
    with native("matmul"):
        got = inside_a_function(lambda a, b: torch.mm(a, b, out=torch.ones(sizes[::2])), a, b)
    assert_near(got, a @ b, a.double() @ b.double())
