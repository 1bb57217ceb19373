"""A subnormal operand, or a subnormal value on the way, must not be lost from a normal result."""

import imbrex
import pytest
import torch
import torch.nn.functional as F
from reference import ATTENTION, assert_operator, both_ways, native
from torch import randn
from torch.testing import assert_close


@pytest.mark.parametrize("rows", [2, 70])
def test_a_product(rows):
    assert_operator("linear", randn(rows, 40) * 1e-40, randn(50, 40) * 1e30, terms=0.0)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_norm_whose_squares_are_subnormal(name):
    assert_operator(name, randn(9, 64) * 1e-19, [64], eps=0.0, terms=0.0)


@pytest.mark.parametrize("heads", [1, 8])
@pytest.mark.parametrize("upstream", [1e-37, 1e-5, 1e30])
def test_attention_with_tiny_and_huge_gradients(upstream, heads):
    query, key, value, dout = randn(4, heads, 70, 24)
    assert_operator(ATTENTION, query, key, value, randn(heads, 70, 70), upstream=dout * upstream, terms=0.0)


def test_keys_that_attention_all_but_ignores_keep_their_gradients():
    inputs, bias = randn(3, 2, 40, 16), -70.0 * (torch.arange(40) % 2)
    with native(ATTENTION):
        ours = both_ways(imbrex.functional.scaled_dot_product_attention, inputs, {"attn_mask": bias})
    exact = both_ways(F.scaled_dot_product_attention, inputs.double(), {"attn_mask": bias.double().expand(40, 40)})
    for got, expected in zip(ours[2:], exact[2:], strict=True):
        assert (got - expected)[:, 1::2].norm() < 1e-5 * expected[:, 1::2].norm()


def adamw_steps(kind, start, gradients, dtype=torch.float32, **options):
    parameter = torch.full((100,), start, dtype=dtype, requires_grad=True)
    optimizer = kind([parameter], **options)
    for gradient in gradients:
        parameter.grad = torch.full_like(parameter, gradient)
        optimizer.step()
    return parameter.detach(), optimizer.state[parameter]


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(
    ("start", "gradient", "eps"), [(1.0, 1e-18, 0.0), (1.0, 1e-18, 1e-30), (0.0, 1e-38, 1e-8), (0.0, 1e-18, 1e-8)]
)
def test_adamw(start, gradient, eps, amsgrad):
    ours, exact = (
        adamw_steps(kind, start, [gradient, 0.0, 0.0, gradient], dtype, eps=eps, amsgrad=amsgrad)[0]
        for kind, dtype in ((imbrex.optim.AdamW, torch.float32), (torch.optim.AdamW, torch.float64))
    )
    assert_close(ours.double(), exact, atol=0, rtol=1e-5)


def test_adamws_decayed_moments_end_at_zero():
    _, state = adamw_steps(imbrex.optim.AdamW, 1.0, [1e-3] + [0.0] * 60, betas=(0.2, 0.25))
    assert not state["exp_avg"].any()
    assert not state["exp_avg_sq"].any()
