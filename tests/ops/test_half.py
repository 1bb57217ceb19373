"""bfloat16 and float16 are computed in float32 and rounded once, and have stock's result types."""

import copy
from functools import partial

import imbrex
import models
import peft
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from imbrex import functional
from reference import ATTENTION, as_double, both_ways, gradients, native
from strategies import positive, tensors
from torch import nn, randn

HALVES = [torch.bfloat16, torch.float16]


def linear_cross_entropy(x, weight, target):
    return F.cross_entropy(F.linear(x, weight), target)


CALLS = {
    "linear": lambda new, m, n, k: [new(m, k), new(n, k), new(n)],
    "matmul": lambda new, m, n, k: [new(2, m, k), new(2, k, n)],
    "add": lambda new, m, n, k: [new(m, n), new(n)],
    "mul": lambda new, m, n, k: [new(m, n), new(m, 1)],
    "sum": lambda new, m, n, k: [new(m, n), k % 2],
    "gelu": lambda new, m, n, k: [new(m, n)],
    "silu": lambda new, m, n, k: [new(m, n)],
    "softmax": lambda new, m, n, k: [new(m, n), k % 2],
    "layer_norm": lambda new, m, n, k: [new(m, n + 3), (n + 3,), new(n + 3), new(n + 3)],
    "rms_norm": lambda new, m, n, k: [new(m, n + 3), (n + 3,), new(n + 3), 1e-5],
    "embedding": lambda new, m, n, k: [torch.randint(k, (m,)), new(k, n)],
    "cross_entropy": lambda new, m, n, k: [new(m, n), torch.randint(n, (m,))],
    "linear_cross_entropy": lambda new, m, n, k: [new(m, k), new(n, k), torch.randint(n, (m,))],
    ATTENTION: lambda new, m, n, k: [new(2, m, 16), new(2, n, 16), new(2, n, 24), new(m, n)],
}


def same_layout_in(dtype, tensor):
    storage = torch.empty(0).set_(tensor.untyped_storage()).to(dtype)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=25)
@given(data=st.data(), dtype=st.sampled_from(HALVES), sizes=st.tuples(positive, positive, positive))
def test_each_operator(name, data, dtype, sizes):
    def new(*shape):
        return same_layout_in(dtype, data.draw(tensors(shape, expanded=False)))

    torch.manual_seed(0)
    args = CALLS[name](new, *sizes)
    stock = linear_cross_entropy if name == "linear_cross_entropy" else getattr(F, name, None) or getattr(torch, name)
    upstream = randn(stock(*map(as_double, args)).shape).to(dtype)
    with native(name):
        got = both_ways(getattr(functional, name), args, upstream=upstream)
    # These three gradients are made from rounded values, and are differences of terms as large as the upstream's.
    terms = upstream.double().norm() if name in ("softmax", "mul", ATTENTION) else 0
    for ours, exact in zip(got, both_ways(stock, map(as_double, args), upstream=upstream), strict=True):
        assert ours.dtype == dtype
        assert (ours - exact).norm() <= torch.finfo(dtype).eps / 2 * (exact.norm() + terms) + 1e-4


@pytest.mark.parametrize("dtype", HALVES)
def test_a_fused_loss_does_not_change_the_type_of_later_results(dtype):
    x, weight = randn(8, 16, dtype=dtype, requires_grad=True), randn(32, 16, dtype=dtype)
    functional.linear_cross_entropy(x, weight, torch.randint(32, (8,))).float().backward()
    assert functional.linear(randn(8, 16), randn(4, 16)).dtype == torch.float32
    assert functional.linear(x, weight).dtype == dtype


@pytest.mark.parametrize("dtype", HALVES)
def test_every_value_is_read_and_rounded_as_stock_does(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    for factor in 1.0, 1.5, 1.0009765625, 0.3:
        expected = (every.float() * factor).to(dtype)
        torch.testing.assert_close(functional.mul(every, factor), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_sums_are_kept_in_float32(dtype):
    ones = torch.ones(2048, 2048, dtype=dtype)
    assert (functional.linear(ones[:300], ones[:300]) == 2048).all()
    assert (functional.sum(ones, 0) == 2048).all()
    logits = torch.zeros(100_000, 8, dtype=dtype)  # the sum of their losses is beyond float16
    assert functional.cross_entropy(logits, torch.zeros(100_000, dtype=torch.int64)) == torch.tensor(8.0).log().to(
        dtype
    )


def test_mixed_types_follow_stock():
    x, weight = randn(4, 6).bfloat16(), randn(6)
    for ours, stock, args in [
        (functional.add, torch.add, (x, weight)),
        (functional.add, torch.add, (x, x.half())),
        (functional.mul, torch.mul, (weight[0], x)),
        (functional.mul, torch.mul, (x[0, 0], 2.0)),
        (functional.layer_norm, F.layer_norm, (x, (6,), weight, weight)),
        (partial(functional.softmax, dtype=torch.float32), partial(F.softmax, dtype=torch.float32), (x, 1)),
    ]:
        torch.testing.assert_close(both_ways(ours, args), both_ways(stock, args), rtol=2e-2, atol=2e-2)
    with pytest.raises(RuntimeError, match="dtype"):
        functional.linear(x, randn(3, 6))


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


PREPARATIONS = {
    "optimize": imbrex.optimize,
    "compile": lambda model: torch.compile(model, backend="imbrex"),
    "fuse_loss": partial(imbrex.optimize, fuse_loss=True),
}


@pytest.mark.parametrize("prepare", PREPARATIONS.values(), ids=PREPARATIONS)
@pytest.mark.parametrize(
    "build",
    [
        pytest.param(models.bert, marks=pytest.mark.slow),
        pytest.param(models.gpt2, marks=pytest.mark.slow),
        models.llama,
    ],
)
@pytest.mark.parametrize("mode", ["autocast", "weights", "lora"])
def test_a_model_is_as_accurate_as_stocks(prepare, build, mode):
    def loss(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
            output = model(**batch)
        types.append((output.logits.dtype, output.loss.dtype))
        return output.loss

    torch.compiler.reset()
    (model, batch), types = build(), []
    model = {"autocast": lambda m: m, "weights": nn.Module.bfloat16, "lora": lambda m: with_lora(m.bfloat16())}[mode](
        model
    )
    exact, usual = gradients(copy.deepcopy(model).double(), lambda m: m(**batch).loss), gradients(model, loss)
    with native("linear", ATTENTION):
        got = gradients(prepare(model), loss)
    assert types[0] == types[1]
    assert (got - exact).norm() <= 1.5 * (usual - exact).norm()


@pytest.mark.parametrize("dtype", HALVES)
def test_adamw_keeps_updates_that_are_too_small_to_move_a_weight(dtype):
    def after_steps(adamw, dtype):
        weight = torch.ones(50, dtype=dtype, requires_grad=True)
        optimizer = adamw([weight], lr=1e-4)
        for step in range(400):
            if step == 200:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            weight.grad = torch.ones_like(weight) * (step % 2 + 1)
            optimizer.step()
        return 1 - weight.detach().float()

    assert not after_steps(torch.optim.AdamW, dtype).any()
    torch.testing.assert_close(
        after_steps(imbrex.optim.AdamW, dtype), after_steps(torch.optim.AdamW, torch.float32), rtol=0.1, atol=0
    )


@pytest.mark.parametrize("copies", [1, 23])  # The larger result is streamed.
def test_bfloat16_is_rounded_as_stock_rounds_it(copies):
    """Every bfloat16 number is tried with the low bits at which rounding turns, subnormal numbers included."""
    low = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    x = ((torch.arange(1 << 16, dtype=torch.int32)[:, None] << 16) | low).view(torch.float32).flatten().repeat(copies)
    out = torch.empty_like(x, dtype=torch.bfloat16)
    imbrex._runtime.native.native.call("copy", {"input": x, "out": out}, None, "highest", None)
    assert torch.equal(out.isnan(), x.isnan())
    assert torch.equal(*(each.nan_to_num(0).view(torch.int16) for each in (out, x.bfloat16())))


@pytest.mark.parametrize("name", ["add", "mul"])
@pytest.mark.parametrize("other", [torch.float32, *HALVES])
def test_bfloat16_beside_any_type_gives_stocks_bits(name, other):
    a, b = randn(5, 117).bfloat16()[:, 3:], randn(5, 114).to(other)
    with native(name):
        assert torch.equal(getattr(functional, name)(a, b), getattr(torch, name)(a, b))
