from concurrent.futures import ThreadPoolExecutor

import imbrex
import pytest
import torch
from imbrex import functional
from imbrex._runtime.precision import matmul_precision
from reference import assert_operator
from torch import inf, nn, randn
from torch.utils.checkpoint import checkpoint


def test_a_long_sum_of_positive_terms_is_as_accurate_as_stocks():
    assert_operator("matmul", torch.rand(2, 16, 3000), torch.rand(2, 3000, 16))


def test_infinities_and_the_largest_floats_survive_the_split():
    x = torch.tensor([[inf, 1], [-inf, 1], [torch.finfo(torch.float32).max, 0]])
    weight = torch.tensor([[0.5, 1], [-1 / 3, 2], [0, 1], [inf, 1]])
    torch.testing.assert_close(functional.linear(x, weight), x @ weight.T, equal_nan=True, rtol=1e-3, atol=0)


def test_high_precision_has_the_error_of_tf32():
    a, b = randn(64, 256), randn(256, 64)
    with matmul_precision("high"):
        error = functional.matmul(a, b) - a.double() @ b.double()
    assert (error.norm() / (a @ b).norm()).item() == pytest.approx(2.94e-4, rel=0.1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_on_autograds_thread_has_its_forward_passs_precision(reentrant):
    """A GPU's backward pass always runs on another thread. The simulator's tensors have to be sent to one."""

    def gradient(precision, call):
        x.grad = None
        with imbrex.precision(precision):
            loss = call(x).square().sum()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(loss.backward).result()
        return x.grad

    model, x = imbrex.optimize(nn.Sequential(nn.Linear(32, 32), nn.Tanh())), randn(16, 32, requires_grad=True)
    got = gradient("high", lambda x: checkpoint(model, x, use_reentrant=reentrant))
    assert torch.equal(got, gradient("high", model))
    assert not torch.equal(got, gradient("highest", model))
