import imbrex
import models
import torch


def test_it_counts_forward_calls_and_times_both_ways():
    model = imbrex.optimize(models.mlp())
    with imbrex.profile() as outer:
        with imbrex.profile() as inner:
            y = model(torch.randn(3, 12))
        imbrex.functional.mul(y, y).sum().backward()
    model(torch.randn(3, 12))
    assert inner.native == {"linear": 2, "gelu": 1, "layer_norm": 1}
    assert outer.native == {**inner.native, "mul": 1}
    rows = {line[:22].strip(): line.split() for line in str(outer).splitlines()}
    assert rows["linear (backward)"][-1] == "GFLOP/s"
    assert rows["gelu"][-1] == "GB/s"


def test_a_backward_pass_that_stock_did_is_shown():
    x = torch.randn(3, requires_grad=True)
    with imbrex.profile() as profile:
        torch.autograd.grad(imbrex.functional.gelu(x).sum(), x, create_graph=True)
    assert "gelu (backward) x 1: a second derivative is wanted" in str(profile)


def test_it_accounts_for_stock_operators_that_have_no_route():
    model = imbrex.optimize(torch.nn.Sequential(torch.nn.Conv1d(256, 256, 9), torch.nn.GELU()))
    optimizer = torch.optim.Adam(model.parameters())
    with imbrex.profile() as profile:
        model(torch.randn(4, 256, 500)).sum().backward()
        optimizer.step()
    assert str(profile).startswith("Wall time")
    assert {"conv1d", "convolution (backward)", "Adam.step"} <= set(profile._stock_efforts)
    assert 0 < profile.seconds < profile.seconds + profile.stock_seconds <= profile.wall_seconds
