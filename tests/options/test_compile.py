"""Each rule of the torch.compile back end fires on its pattern, keeps off a near miss, and changes no result."""

import math
from collections import Counter
from typing import NamedTuple

import imbrex
import models
import pytest
import torch
import torch.nn.functional as F
from imbrex._graph import compile_graph
from reference import assert_same_function, both_ways, gradients
from torch import inf, randn
from torch._dynamo.testing import CompileCounterWithBackend

X, ROW, WEIGHT, HEADS = (2, 5, 8), (8,), (8, 8), (2, 4, 5, 8)
COS, SIN = randn(2, 5, 8)
FROZEN = randn(WEIGHT)
HIDDEN = torch.ones(5, 5, dtype=torch.bool).triu(1)


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


def rms(x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-6)


def rotary(x, sign):
    first, second = x[..., :4], x[..., 4:]
    return x * COS + torch.cat((-second, first) if sign < 0 else (second, -first), dim=-1) * SIN


def attend(q, k, v, dim=-1):
    return (q @ k.transpose(-1, -2) / 3).masked_fill(HIDDEN, -inf).softmax(dim) @ v


def adapted(x, weight, down, up):
    return F.linear(x, weight) + F.linear(F.linear(x, down), up) * 0.7


def beside_an_adapter(other, x, weight, down, up):
    return F.linear(other, weight) * adapted(x, weight, down, up)


def repeated(heads, axis):
    shape = (2, 2, 2, 5, 8)
    return heads.unsqueeze(axis).expand(shape).reshape(HEADS)


def both_used(hidden, rest):
    return rest(hidden) + hidden.sin()


class Case(NamedTuple):
    shapes: list
    pattern: object
    near_miss: object


def with_sinks(q, k, v, sinks, kept=slice(None, -1)):
    scores = torch.cat([q @ k.transpose(-1, -2) * 0.3, sinks], -1)
    return F.softmax(scores - scores.max(-1, keepdim=True).values, dim=-1)[..., kept] @ v


QUERY, CACHED = randn(2, 4, 1, 8), randn(2, 2, 2, 5, 8)


def one_query(x, axis):
    """The attention needs no gradient, as in decoding."""
    key, value = (repeated(each.to(x.dtype), axis) for each in CACHED)
    return (F.softmax(QUERY.to(x.dtype) @ key.transpose(2, 3) * 0.3, dim=-1) @ value) * x


def by_halves(x, other):
    halves, cos, sin = x.chunk(2, -1), COS[:, :4].to(x.dtype), COS[:, 4:].to(x.dtype)
    return torch.cat([halves[0] * cos - halves[1] * sin, halves[1] * cos + halves[other] * sin], -1)


CASES = {
    "conv1d": Case(
        [X, WEIGHT, ROW],
        lambda x, w, b: torch.addmm(b, x.view(-1, 8), w).view(X),
        lambda x, w, b: torch.addmm(b, x.view(-1, 8), w).view(5, 2, 8),
    ),
    "tanh_gelu": Case([X], tanh_gelu, lambda x: tanh_gelu(x, cubic=0.0447)),
    "silu": Case([X], lambda x: x * x.sigmoid(), lambda x: x * (1.702 * x).sigmoid()),
    "rms_norm": Case([X], rms, lambda x: rms(x, dim=1)),
    "rms_norm_weight": Case([X, ROW, (5, 1)], lambda x, w, _: w * rms(x), lambda x, _, w: w * rms(x)),
    "attention": Case([HEADS] * 3, attend, lambda q, k, v: attend(q, k, v, dim=-2)),
    "attention_with_sinks": Case(
        [HEADS, HEADS, HEADS, (*HEADS[:-1], 1)], with_sinks, lambda *args: with_sinks(*args, kept=slice(1, None))
    ),
    "repeated_heads": Case(
        [HEADS, (2, 2, 5, 8), (2, 2, 5, 8)],
        lambda q, k, v: F.scaled_dot_product_attention(q, repeated(k, 2), repeated(v, 2)),
        lambda q, k, v: F.scaled_dot_product_attention(q, repeated(k, 1), repeated(v, 1)),
    ),
    "repeated_heads_in_decoding": Case([ROW], lambda x: one_query(x, 2), lambda x: one_query(x, 1)),
    "lora": Case(
        [X, (3, 8), (8, 3), WEIGHT],
        lambda x, down, up, _: (
            F.linear(x, FROZEN.to(x.dtype), COS[0].to(x.dtype)) + F.linear(F.linear(x, down), up) * 0.7
        ),
        lambda x, down, up, trained: F.linear(x, trained) + F.linear(F.linear(x, down), up) * 0.7,
    ),
    "rotary": Case([HEADS], lambda x: rotary(x, -1), lambda x: rotary(x, 1)),
    "rotary_by_halves": Case([HEADS], lambda x: by_halves(x, 0), lambda x: by_halves(x, 1)),
    "interleaved": Case([X], lambda x: x[..., ::2] * x[..., 1::2], lambda x: x[..., ::2] * x[..., :4]),
    "gate": Case([X, X], lambda x, gain: F.silu(x) * gain, lambda x, gain: F.silu(x) * gain[0]),
    "frozen_projections": Case(
        [X, (3, 8), (8, 3)],
        lambda x, down, up: beside_an_adapter(x, x, FROZEN.to(x.dtype), down, up),
        lambda x, down, up: beside_an_adapter(-x, x, FROZEN.to(x.dtype), down, up),
    ),
    "activated_frozen": Case(
        [X, X, (3, 8), (8, 3)],
        lambda x, gain, down, up: adapted(F.silu(x) * gain, FROZEN.to(x.dtype), down, up),
        lambda x, gain, down, up: adapted(F.silu(x) + gain, FROZEN.to(x.dtype), down, up),
    ),
    "mlp": Case(
        [X, WEIGHT, ROW, WEIGHT],
        lambda x, w, b, v: F.linear(F.gelu(F.linear(x, w, b)), v, b),
        lambda x, w, b, v: both_used(F.gelu(F.linear(x, w, b)), lambda h: F.linear(h, v)),
    ),
    "activated_linear": Case(
        [X, X, WEIGHT],
        lambda x, gain, w: F.linear(F.silu(x) * gain, w),
        lambda x, gain, w: both_used(F.silu(x) * gain, lambda h: F.linear(h, w)),
    ),
    "linear_activate": Case(
        [X, WEIGHT, ROW],
        lambda x, w, b: F.gelu(F.linear(x, w, b), approximate="tanh"),
        lambda x, w, b: F.gelu(F.linear(x, w, b).mul_(2)),
    ),
    "projections": Case(
        [X, WEIGHT, WEIGHT, WEIGHT, ROW],
        lambda x, u, v, w, b: F.linear(x, u, b) * F.linear(x, v) + F.linear(x, w, b),
        lambda x, u, v, w, b: F.linear(x, u, b) * F.linear(-x, v),
    ),
    "add_norm": Case(
        [X, X, ROW, ROW],
        lambda x, skip, w, b: both_used(x + skip, lambda total: F.layer_norm(total, ROW, w, b)),
        lambda x, skip, w, b: F.layer_norm(torch.add(x, skip, alpha=2), ROW, w, b),
    ),
}


@pytest.fixture
def fired(monkeypatch):
    """How often each rule changed a graph."""
    counts, apply = Counter(), compile_graph.apply

    def counting(rule, graph, **options):
        before = list(graph.nodes)
        apply(rule, graph, **options)
        counts[rule.__name__] += any(node._erased for node in before)

    torch.compiler.reset()
    monkeypatch.setattr(compile_graph, "apply", counting)
    return counts


def assert_compiles(function, shapes):
    compiled = torch.compile(function, backend="imbrex", fullgraph=True)
    assert_same_function(compiled, function, [randn(shape) for shape in shapes])


def test_every_rule_has_a_case():
    assert [rule.__name__ for rule in (*compile_graph.FIRST_RULES, *compile_graph.LATER_RULES)] == list(CASES)


@pytest.mark.parametrize("rule", CASES)
def test_a_rule_fires(rule, fired):
    assert_compiles(CASES[rule].pattern, CASES[rule].shapes)
    assert fired[rule]


@pytest.mark.parametrize("rule", CASES)
def test_a_rule_keeps_off_a_near_miss(rule, fired):
    assert_compiles(CASES[rule].near_miss, CASES[rule].shapes)
    assert not fired[rule]


@pytest.mark.parametrize("rule", CASES)
def test_a_fused_operator_has_a_second_derivative(rule, fired):
    def penalty(function):
        def of_arguments(*args):
            found = torch.autograd.grad(function(*args).sin().sum(), args, create_graph=True, materialize_grads=True)
            return torch.cat([gradient.flatten() for gradient in found])

        return of_arguments

    shapes, pattern, _ = CASES[rule]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        compiled = torch.compile(pattern, backend="imbrex", fullgraph=True)
        assert_same_function(penalty(compiled), penalty(pattern), [randn(shape) / 2 for shape in shapes])


def test_nothing_moves_across_a_write_in_place(fired):
    def function(x, u, v):
        x = x.clone()
        first = F.linear(x, u.detach())
        x.mul_(2)
        return first * F.linear(x, v)

    assert_compiles(function, [X, WEIGHT, WEIGHT])
    assert not fired["projections"]


def test_attention_whose_weights_are_also_used_stays_apart(fired):
    assert_compiles(lambda q, k: both_used((q @ k.mT).softmax(-1), lambda weights: weights @ k[..., :5]), [HEADS] * 2)
    assert not fired["attention"]


def test_attention_takes_a_position_bias_and_a_mask(fired):
    def with_two_biases(q, k, v, positions, mask):
        scores = q @ k.mT / 3
        scores += positions
        return (scores + mask).softmax(-1) @ v

    assert_compiles(with_two_biases, [HEADS, HEADS, HEADS, (4, 5, 5), (2, 1, 1, 5)])
    assert fired["attention"]


@pytest.mark.parametrize("join", [lambda x: x.transpose(1, 2).reshape(2, 5, -1), lambda x: x.view(2, -1), lambda x: x])
def test_attention_without_gradients_has_stocks_layout_where_that_shows(join, fired):
    def on_split_heads(*tokens):
        return join(attend(*(x.transpose(1, 2) for x in tokens)))

    tokens = randn(3, 2, 5, 4, 8).unbind()
    with torch.no_grad():
        got = torch.compile(on_split_heads, backend="imbrex", fullgraph=True)(*tokens)
    torch.testing.assert_close(got, on_split_heads(*tokens), check_stride=True)
    assert fired["attention"]


def test_fused_dropout_draws_the_mask_of_dropout_alone(fired):
    def block(dropout):
        return lambda x, skip, weight: F.layer_norm(dropout(x, 0.4) + skip, ROW, weight)

    args, results = [randn(X), randn(X), randn(ROW)], []
    for function in torch.compile(block(F.dropout), backend="imbrex"), block(imbrex.functional.dropout):
        torch.manual_seed(1)
        results.append(both_ways(function, args))
    torch.testing.assert_close(*results)
    assert fired["add_norm"]


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize("is_first_layer", [False, True])
def test_lora_with_padding_and_an_input_of_its_own(drops, is_first_layer, fired):
    def layer(x, down, up):
        x = x.detach() if is_first_layer else x
        out = F.linear(x, weight.to(x.dtype)) + F.linear(F.linear(x * kept if drops else x, down), up)
        return out * is_real

    weight, kept, is_real = randn(70, 50), torch.rand(3, 40, 50) > 0.2, torch.rand(3, 40, 1) > 0.4
    assert_compiles(layer, [(3, 40, 50), (5, 50), (70, 5)])
    assert fired["lora"]


def test_an_activation_is_computed_again_instead_of_saved(fired):
    def saved_elements(function):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            function(*args)
        return sum({t.data_ptr(): t.numel() for t in saved}.values())

    args = [randn(shape, requires_grad=True) for shape in CASES["mlp"].shapes]
    compiled = torch.compile(CASES["mlp"].pattern, backend="imbrex")
    saved_elements(compiled)
    assert saved_elements(compiled) == saved_elements(CASES["mlp"].pattern) - math.prod(X)


@pytest.mark.parametrize(
    ("build", "rules"),
    [
        pytest.param(models.bert, ["mlp", "projections", "add_norm"], marks=pytest.mark.slow),
        pytest.param(models.gpt2, ["conv1d", "tanh_gelu", "mlp", "add_norm"], marks=pytest.mark.slow),
        (models.llama, ["rms_norm_weight", "rotary", "gate", "activated_linear", "projections", "add_norm"]),
    ],
)
def test_changing_lengths_share_one_fused_graph(build, rules, fired):
    model, backend = build()[0], CompileCounterWithBackend("imbrex")
    compiled, counts = torch.compile(model, backend=backend), []
    for length in 11, 12, 19, 40, 300:
        if length == 12:  # Dynamo lets a size vary once it has seen it change
            fired.clear()
        batch = models.padded_text(length)
        got, expected = (gradients(m, lambda m, batch=batch: m(**batch).loss) for m in (compiled, model))
        torch.testing.assert_close(got, expected)
        counts.append(backend.frame_count)
    assert counts[1] == counts[-1]
    assert all(fired[rule] for rule in rules), fired


def test_other_types_are_left_to_stock(fired):
    shapes, pattern, _ = CASES["mlp"]
    args = [randn(shape, dtype=torch.float64) for shape in shapes]
    with imbrex.profile() as profile:
        assert torch.equal(torch.compile(pattern, backend="imbrex")(*args), pattern(*args))
    assert (profile.native, profile.fallback) == ({}, {"linear": 2, "gelu": 1})
