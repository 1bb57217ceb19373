"""Under autocast, a fully trained block keeps its fusions, and each result keeps the type that stock gives it."""

import copy
from collections import Counter
from contextlib import nullcontext
from functools import partial

import imbrex
import models
import pytest
import torch
import torch.nn.functional as F
from imbrex._graph import compile_graph
from imbrex._graph.rules import replacements
from reference import as_double, assert_near, both_ways, named_gradients
from torch import bfloat16, float32, randn

X, ROW, WEIGHT = (2, 5, 8), (8,), (8, 8)
COS, SIN = randn(2, 5, 8)

autocast = partial(torch.autocast, "cpu", bfloat16)


@pytest.fixture
def fused(monkeypatch):
    """Counts the calls that the rules write, by name."""
    counts, fuse = Counter(), compile_graph.apply

    def counting(rule, graph, **options):
        def calls():
            targets = (node.target for node in graph.nodes)
            return Counter(t.__name__ for t in targets if getattr(t, "__module__", "") == replacements.__name__)

        before = calls()
        fuse(rule, graph, **options)
        counts.update(calls() - before)

    monkeypatch.setattr(compile_graph, "apply", counting)
    torch.compiler.reset()
    return counts


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (models.llama, {"rms_norm", "projections", "rotary", "add_norm", "gate", "activated_linear"}),
        (models.bert, {"projections", "add_norm", "mlp"}),
        (models.gpt2, {"add_norm", "mlp"}),
        (models.vit, {"projections", "add_norm", "mlp"}),
    ],
)
def test_a_trained_block_keeps_its_fusions_and_stocks_accuracy(fused, build, expected):
    def loss(model):
        with autocast():
            return model(**batch).loss

    model, batch = build()
    doubles = {name: as_double(value) for name, value in batch.items()}
    exact = named_gradients(copy.deepcopy(model).double(), lambda model: model(**doubles).loss)
    stock = named_gradients(copy.deepcopy(model), loss)
    with imbrex.profile() as profile:
        ours = named_gradients(imbrex.optimize(model, compile=True), loss)
    assert expected <= fused.keys()
    assert "not compiled" not in str(profile)
    for name, gradient in ours.items():
        assert_near(gradient, stock[name], exact[name], name=name)


def rotary(x):
    return x * COS + torch.cat((-x[..., 4:], x[..., :4]), dim=-1) * SIN


def add_norm(x, residual, weight):
    total = x + residual
    return F.layer_norm(total, ROW, weight) * total


def with_autocast_off(x, first, second):
    hidden = F.gelu(F.linear(x, first))
    with autocast(enabled=False):
        return F.linear(hidden.float(), second)


# Each has a function, the shape and type of each argument, and the fused calls that it must come to.
CASES = {
    "linear_activate": (
        lambda x, w, b: F.silu(F.linear(x, w, b)),
        [X, WEIGHT, ROW],
        [float32] * 3,
        {"linear_activate"},
    ),
    "mlp": (lambda x, v, w: F.linear(F.gelu(F.linear(x, v)), w), [X, WEIGHT, WEIGHT], [float32] * 3, {"mlp"}),
    "projections": (
        lambda x, v, w: F.linear(x, v) * F.linear(x, w),
        [X, WEIGHT, WEIGHT],
        [float32] * 3,
        {"projections"},
    ),
    "a narrow activation": (
        lambda x, w: F.linear(F.gelu(x), w),
        [X, WEIGHT],
        [bfloat16, float32],
        {"activated_linear"},
    ),
    "a wide activation": (lambda x, w: F.linear(F.gelu(x), w), [X, WEIGHT], [float32] * 2, set()),
    "a wide gain": (lambda x, gain: F.silu(x) * gain, [X, X], [bfloat16, float32], set()),
    "rotary": (rotary, [X], [bfloat16], {"rotary"}),
    "a narrow branch": (add_norm, [X, X, ROW], [bfloat16, float32, float32], {"add_norm"}),
    "a narrow residual": (add_norm, [X, X, ROW], [float32, bfloat16, float32], {"add_norm"}),
    "a narrow sum": (add_norm, [X, X, ROW], [bfloat16, bfloat16, float32], {"add_norm"}),
    "autocast ends in between": (with_autocast_off, [X, WEIGHT, WEIGHT], [float32] * 3, {"linear_activate"}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_fused_call_has_stocks_types(fused, name):
    function, shapes, types, expected = CASES[name]
    args = [randn(shape).to(dtype) for shape, dtype in zip(shapes, types, strict=True)]
    ours = both_ways(autocast()(torch.compile(function, backend="imbrex", fullgraph=True)), args)
    stock = both_ways(autocast()(function), args)
    assert fused.keys() == expected
    if name == "autocast ends in between":  # Its `float()` rules out float64.
        exact = both_ways(function, args)
    else:
        exact = both_ways(function, [arg.double() for arg in args])
    for results in zip(ours, stock, exact, strict=True):
        assert_near(*results)


@pytest.mark.parametrize("precision", ["high", "int8"])
def test_fused_layers_have_the_bits_of_single_ones(precision):
    x, first, second, bias = randn(70, 96), randn(96, 96), randn(96, 96), randn(96)
    linear, gelu = imbrex.functional.linear, imbrex.functional.gelu
    with autocast(), imbrex.precision(precision):
        query, key, _ = replacements.projections(x, first, bias, second, None)
        assert torch.equal(query, linear(x, first, bias))
        assert torch.equal(key, linear(x, second))
        assert torch.equal(replacements.linear_activate(x, first, bias, "gelu"), gelu(query))
        assert torch.equal(replacements.mlp(x, first, bias, "gelu", second, None), linear(gelu(query), second))


@pytest.mark.usefixtures("default_routing")
@pytest.mark.parametrize("at_any_size", [False, True])
def test_small_calls_are_fused_only_for_a_caller_who_asks(fused, at_any_size):
    def backend(module, examples):
        compile_graph.fuse(module, at_any_size=at_any_size)
        module.recompile()
        return module

    x, gain = randn(2, *X)
    got = torch.compile(lambda x, gain: F.silu(x) * gain, backend=backend)(x, gain)
    assert fused == Counter(gate=at_any_size)
    torch.testing.assert_close(got, F.silu(x) * gain)


# Each has a form of the layer, and the same in stock's calls.
FORMS = {
    "plain": (imbrex.functional.linear, F.linear),
    "projections": (
        lambda x, w, b: sum(replacements.projections(x, w, b, w, None)[:2]),
        lambda x, w, b: F.linear(x, w, b) + F.linear(x, w),
    ),
    "activated": (
        lambda x, w, b: replacements.activated_linear(imbrex.functional.linear(x, w.detach()), None, "silu", w, b),
        lambda x, w, b: F.linear(F.silu(F.linear(x, w.detach())), w, b),
    ),
    "mlp": (
        lambda x, w, b: replacements.mlp(x, w, b, "gelu", w, None),
        lambda x, w, b: F.linear(F.gelu(F.linear(x, w, b)), w),
    ),
}


@pytest.mark.parametrize("precision", [None, "highest"])
@pytest.mark.parametrize("form", FORMS)
def test_a_float32_weight_is_cast_only_at_the_highest_precision(form, precision):
    ours, stock = FORMS[form]
    args, saved = [randn(30, 40), randn(40, 40) / 6, randn(40)], []
    with (
        imbrex.precision(precision) if precision else nullcontext(),
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor),
    ):
        got = both_ways(autocast()(ours), args)
    assert {tensor.dtype for tensor in saved if tensor.shape == (40, 40)} == {bfloat16 if precision else float32}
    for results in zip(got, both_ways(autocast()(stock), args), both_ways(stock, map(as_double, args)), strict=True):
        assert_near(*results)


@pytest.mark.parametrize("form", FORMS)
def test_a_layer_with_a_float32_weight_has_a_second_derivative(form):
    def penalty(function):
        def of_arguments(*args):
            found = torch.autograd.grad(autocast()(function)(*args).square().sum(), args, create_graph=True)
            return torch.cat([gradient.flatten() for gradient in found])

        return of_arguments

    ours, stock = map(penalty, FORMS[form])
    args = [randn(30, 40), randn(40, 40) / 6, randn(40)]
    for results in zip(
        both_ways(ours, args), both_ways(stock, args), both_ways(stock, map(as_double, args)), strict=True
    ):
        assert_near(*results)


def test_mixed_types_are_an_error_outside_autocast():
    with imbrex.precision("high"), pytest.raises(RuntimeError, match="dtype"):
        imbrex.functional.linear(randn(3, 8).bfloat16(), randn(5, 8))


@pytest.mark.parametrize("is_inference", [False, True])
def test_a_float32_buffer_may_be_updated_before_the_backward_pass(is_inference):
    def input_gradient(linear):
        with torch.inference_mode(is_inference):
            bank = start.clone()
        y = autocast()(linear)(x, bank[:30])
        with torch.inference_mode(is_inference):
            bank.zero_()
        return torch.autograd.grad(y.square().sum(), x)[0]

    x, start = randn(20, 40, requires_grad=True), randn(50, 40)
    exact = 2 * x.double() @ start[:30].double().t() @ start[:30].double()
    assert_near(input_gradient(imbrex.functional.linear), input_gradient(F.linear), exact)


def test_an_optimizer_may_step_inside_the_backward_pass():
    def step(weight):
        with torch.no_grad():
            weight -= weight.grad

    def twice(linear, x, weight):
        x, weight = x.clone().requires_grad_(), torch.nn.Parameter(weight.clone())
        weight.register_post_accumulate_grad_hook(step)
        autocast()(lambda: linear(linear(x, weight), weight))().square().sum().backward()
        return x.grad, weight.detach()

    args = randn(30, 40), randn(40, 40) / 6
    ours, stock = twice(imbrex.functional.linear, *args), twice(F.linear, *args)
    for results in zip(ours, stock, twice(F.linear, *map(as_double, args)), strict=True):
        assert_near(*results)
