"""Tracing changes nothing but rounding. Where it could, the block runs untraced."""

import copy
import enum
import functools
import random

import imbrex
import models
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import gradients
from torch import nn, randn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.utils import is_torchdynamo_compiling

pytestmark = pytest.mark.filterwarnings("ignore:imbrex. .* runs untraced")


def stack_of(function):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
            self.calls = 0

        def forward(self, x):
            return function(self, self.layer(x))

    return nn.Sequential(Block(), Block())


def assert_as_stock(model, program):
    results = []
    for each in copy.deepcopy(model), imbrex.optimize(model, compile=True):
        table.cache_clear()
        for seed in torch.manual_seed, random.seed, np.random.seed:
            seed(1)
        results.append([[program(each) for _ in range(3)], random.random(), np.random.rand(), each.state_dict()])
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)


@functools.cache
def table(width):
    return torch.arange(float(width))


def shuffles(block, x):
    random.shuffle(order := list(range(4)))
    return x[order]


def counts(block, x):
    block.calls += 1
    return x * block.calls


def counts_unless(is_compiling, block, x):
    if not is_compiling():
        block.calls += 1
    return x


def averages_into_a_parameter(block, x):
    block.layer.bias.data.mul_(0.5).add_(x.detach().mean(0))
    return x


BODIES = {
    "write through .data": averages_into_a_parameter,
    "shuffle": shuffles,
    "random number": lambda block, x: x * random.random(),
    "NumPy's generator": lambda block, x: x + torch.from_numpy(np.random.rand(8)).float(),
    "cached tensor": lambda block, x: x + table(8),
    "counter": counts,
    "running statistics": lambda block, x: block.norm(x),
}


@pytest.mark.parametrize("body", BODIES)
def test_state_outside_the_graph(body):
    def program(model):
        table(8).add_(1)
        return model(torch.linspace(-1, 1, 32).view(4, 8).sin())

    assert_as_stock(stack_of(BODIES[body]), program)


@pytest.mark.parametrize(
    "is_compiling", [torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, is_torchdynamo_compiling]
)
def test_a_side_effect_that_compiled_code_would_leave_out(is_compiling):
    model = stack_of(functools.partial(counts_unless, is_compiling))
    assert_as_stock(model, lambda model: (model(randn(4, 8)), model[0].calls, model[1].calls))


def test_a_gradient_that_compiled_code_would_change():
    model = stack_of(lambda block, x: x if torch.compiler.is_compiling() else 2 * x - x.detach())
    assert_as_stock(model, lambda model: gradients(model, lambda model: model(randn(4, 8)).sum()))


def test_code_that_the_user_compiles_is_still_told_so():
    imbrex.optimize(stack_of(lambda block, x: x), compile=True)(x := randn(4, 8))
    assert torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="imbrex")(x).equal(x + 1)


def test_a_block_that_calls_a_compiled_function():
    """The trial beside the real block runs that function, which has to stay one graph."""
    activation = torch.compile(lambda x: x.sin() * x, backend="eager", fullgraph=True)
    assert_as_stock(stack_of(lambda block, x: activation(x)), lambda model: model(randn(4, 8)))


Sign = enum.Enum("Sign", "PLUS MINUS")


@pytest.mark.parametrize("has_gradients", [True, False])
def test_a_setting_that_is_kept_in_a_class(has_gradients):
    class Base:
        shift = 0

    class Settings(Base):
        scale, sign = 1.0, Sign.PLUS

    def program(model):
        results = []
        for values in (1.0, 0, Sign.PLUS), (2.0, 0, Sign.PLUS), (2.0, 3, Sign.PLUS), (2.0, 3, Sign.MINUS):
            Settings.scale, Base.shift, Settings.sign = values
            with torch.set_grad_enabled(has_gradients):
                results.append(model(randn(4, 8)))
        return results

    model = stack_of(lambda block, x: (x if Settings.sign is Sign.PLUS else -x) * Settings.scale + Settings.shift)
    assert_as_stock(model, program)


class Shifting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result + 1 if func is F.gelu else result


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return 2 * result if func is F.linear else result


def with_global_hook(model, x):
    with nn.modules.module.register_module_forward_hook(lambda module, args, result: result / 2):
        return model(x)


def with_mode(model, x):
    with Doubling():
        return model(x)


def with_subclass(model, x):
    result = model(x.as_subclass(Shifting))
    return result.as_subclass(torch.Tensor), isinstance(result, Shifting)


def with_counter_in_one_pass(counts_forward, model, x):
    def step():
        return checkpoint(model, x, use_reentrant=False).sum()

    def counted(function):
        with FlopCounterMode(display=False):
            return function()

    model.zero_grad()
    counted(step).backward() if counts_forward else counted(step().backward)
    return model[0].layer.weight.grad


def with_fx(model, x):
    return torch.fx.symbolic_trace(model)(x)


@pytest.mark.parametrize(
    "watched",
    [
        *(with_global_hook, with_mode, with_subclass, with_fx),
        *(functools.partial(with_counter_in_one_pass, counts_forward) for counts_forward in (True, False)),
    ],
)
def test_a_watcher_that_comes_after_the_trace(watched):
    x = randn(4, 8)
    assert_as_stock(stack_of(lambda block, x: F.gelu(x)), lambda model: (model(x), watched(model, x)))


def test_a_second_derivative_through_an_autograd_function():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, dout):
            return 3 * ctx.saved_tensors[0] ** 2 * dout

    def penalty(model):
        x = randn(4, 8, requires_grad=True)
        return torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0].square().sum()

    assert_as_stock(stack_of(lambda block, x: Cube.apply(x)), lambda model: gradients(model, penalty))


@pytest.mark.usefixtures("default_routing")
def test_dropout_is_the_same_at_every_size_traced_or_not_and_with_or_without_gradients():
    model = models.bert(dropout=0.2)[0].bert
    untraced, traced = imbrex.optimize(copy.deepcopy(model)), imbrex.optimize(model, skip_padding=True)
    for length in 10, 300:
        batch, results = models.padded_text(length), []
        del batch["labels"]
        for each, has_gradients in (untraced, True), (untraced, False), (traced, False), (traced, True):
            torch.manual_seed(1)
            with torch.set_grad_enabled(has_gradients), imbrex.profile() as profile:
                results.append(each(**batch).last_hidden_state[:, :3])
            assert "not compiled" not in str(profile)
        torch.testing.assert_close(results[1:], results[:1] * 3, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_call_inside_a_checkpoint_passes_the_trial(reentrant):
    model = imbrex.optimize(stack_of(lambda block, x: F.dropout(x, 0.5)), compile=True)
    with imbrex.profile() as profile:
        checkpoint(model[0], randn(4, 8, requires_grad=True), use_reentrant=reentrant).sum().backward()
    assert "not compiled" not in str(profile)
    assert profile.native["dropout"] == 1


def test_a_fused_dropout_keeps_its_turn_at_the_generator():
    def function(x, y):
        first, second = F.dropout(x, 0.5), F.dropout(y, 0.5)
        return F.layer_norm(first + y, [8]) + second

    results, operands = [], randn(2, 6, 8)
    for call in imbrex.optimize(models.Formula(function)), torch.compile(function, backend="imbrex"):
        torch.manual_seed(1)
        results.append(call(*operands))
    torch.testing.assert_close(*results)
