"""Compares with float64 PyTorch. The allowance is a multiple of stock's own error in float32."""

import copy
from contextlib import contextmanager
from pathlib import Path

import imbrex
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

ATTENTION = "scaled_dot_product_attention"

# From the kernel, and not from imbrex, so that a broken detection fails a test rather than skips it.
_CPUINFO = Path("/proc/cpuinfo")
CPU_FLAGS = set(_CPUINFO.read_text().split()) if _CPUINFO.exists() else set()


def must_have_int16():
    if imbrex.target() == "avx2":
        return bool({"avx_vnni", "GenuineIntel"} & CPU_FLAGS)
    return imbrex.target() == "avx512" and "avx512_vnni" in CPU_FLAGS


@contextmanager
def native(*operators):
    with imbrex.profile() as profile:
        yield profile
    for name in operators:
        assert profile.native[name] > 0, f"{name} never ran:\n{profile}"
        assert profile.fallback[name] == 0, f"{name} fell back:\n{profile}"


def as_double(value):
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


def assert_near(ours, stock, exact, scale=0.0, name=""):
    """`scale` is the size of the terms, for a small result that is their sum and may cancel by chance."""
    assert ours.shape == stock.shape
    assert ours.dtype == stock.dtype
    ours, stock, exact = (t.detach().double() for t in (ours, stock, exact))
    finite = exact.isfinite()
    torch.testing.assert_close(ours[~finite], exact[~finite], equal_nan=True)
    error, stock_error = ((t - exact)[finite].nan_to_num(nan).norm() for t, nan in ((ours, torch.inf), (stock, 0)))
    assert error <= 4 * stock_error + 1.5e-6 * (exact[finite].norm() + scale), name


def both_ways(function, args, options=None, upstream=None):
    """The result, and the gradients of the floating-point positional arguments."""
    args = [arg.detach().requires_grad_(arg.is_floating_point()) if torch.is_tensor(arg) else arg for arg in args]
    result = function(*args, **options or {})
    if upstream is None:
        upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(5))
    inputs = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]
    return [result, *torch.autograd.grad(result, inputs, upstream.to(result.dtype), materialize_grads=True)]


def assert_same_function(ours, stock, args, options=None, upstream=None, scale=1.0):
    options = options or {}
    untouched = [t for t in (*args, *options.values(), upstream) if torch.is_tensor(t)]
    copies = [t.clone() for t in untouched]
    got = both_ways(ours, args, options, upstream)
    torch.testing.assert_close(untouched, copies, rtol=0, atol=0, equal_nan=True)
    with sdpa_kernel(SDPBackend.MATH):
        usual = both_ways(stock, args, options, upstream)
        exact = both_ways(stock, map(as_double, args), {k: as_double(v) for k, v in options.items()}, upstream)
    for results in zip(got, usual, exact, strict=True):
        assert_near(*results, scale)


def assert_operator(name, *args, upstream=None, terms=1.0, **options):
    with native(name):
        stock = getattr(F, name, None) or getattr(torch, name)
        assert_same_function(getattr(imbrex.functional, name), stock, args, options, upstream, terms)


def named_gradients(model, loss_of):
    model.zero_grad()
    loss_of(model).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def gradients(model, loss_of):
    return torch.cat([each.flatten() for each in named_gradients(model, loss_of).values() if each is not None])


def assert_model(model, batch, *operators, prepare=imbrex.optimize, loss=lambda output: output.loss, ran=native):
    """`prepare(model)` has `model`'s gradient for each parameter, and runs `operators` on imbrex kernels."""
    doubles = {name: as_double(value) for name, value in batch.items()}
    exact = named_gradients(copy.deepcopy(model).double(), lambda m: loss(m(**doubles)))
    usual = named_gradients(copy.deepcopy(model), lambda m: loss(m(**batch)))
    prepared = prepare(model)
    with ran(*operators) as profile:
        ours = named_gradients(prepared, lambda m: loss(m(**batch)))
    for got, (name, expected) in zip(ours.values(), exact.items(), strict=True):  # a wrapper may prefix the names
        assert (got is None) == (expected is None), name
        if expected is not None:
            assert_near(got, usual[name], expected, name=name)
    return profile
