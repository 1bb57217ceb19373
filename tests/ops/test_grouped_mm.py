import subprocess
import sys
from itertools import accumulate, pairwise

import imbrex
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_near, assert_same_function, both_ways, named_gradients, native
from strategies import positive, tensors
from torch import nn, randn


class Experts(nn.Module):
    def forward(self, x, weight, offsets):
        return F.grouped_mm(x, weight, offs=offsets)


def formula(x, weight, offsets):
    parts = [x[first:end] @ matrix for (first, end), matrix in zip(pairwise([0, *offsets]), weight, strict=True)]
    return F.pad(torch.cat(parts), (0, 0, 0, len(x) - offsets[-1]))


def ends(*counts):
    return torch.tensor(list(accumulate(counts)), dtype=torch.int32)


@given(st.data(), st.lists(st.integers(0, 40), min_size=1, max_size=5), st.integers(0, 2), positive, positive)
def test_shapes_strides_and_empty_groups(data, counts, unused, inputs, outputs):
    x, weight = data.draw(tensors((sum(counts) + unused, inputs))), data.draw(tensors((len(counts), inputs, outputs)))
    with native("grouped_mm"):
        assert_same_function(imbrex.optimize(Experts()), formula, (x, weight, ends(*counts)))


@pytest.mark.parametrize("trained", [0, 1])
def test_one_gradient_and_its_derivative(trained):
    def penalty(function):
        def of(*args):
            args = [arg if index == trained else arg.detach() for index, arg in enumerate(args)]
            return torch.autograd.grad(function(*args).square().sum(), args[trained], create_graph=True)[0]

        return of

    operands = randn(21, 8), randn(3, 12, 8).mT, ends(5, 0, 14)
    assert_same_function(penalty(imbrex.optimize(Experts())), penalty(formula), operands)


def test_an_expert_that_no_token_chose_has_no_effect():
    x, weight, offsets = randn(3, 40), randn(6, 24, 40).mT, ends(0, 2, 0, 0, 1, 0)
    expected = formula(x, weight, offsets)
    weight[[0, 2, 3, 5]] = torch.nan
    with native("grouped_mm"):
        torch.testing.assert_close(imbrex.optimize(Experts())(x, weight, offsets), expected)


def test_offsets_that_decrease_are_refused():
    with pytest.raises(RuntimeError, match="offs must not decrease"):
        imbrex.optimize(Experts())(randn(8, 4), randn(2, 4, 4), ends(8, -3))


def test_the_back_end_takes_it_in_bfloat16():
    operands = randn(64, 16).bfloat16(), randn(2, 16, 24).bfloat16(), ends(40, 24)
    with native("grouped_mm"):
        got = both_ways(torch.compile(Experts(), backend="imbrex"), operands)
    exact = both_ways(formula, (operands[0].double(), operands[1].double(), operands[2]))
    for results in zip(got, both_ways(formula, operands), exact, strict=True):
        assert_near(*results)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_mixture_of_experts_has_the_gradients_of_float64(kind, compiled):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "moe_intermediate_size": 24, "head_dim": 8, "vocab_size": 99}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = hf.AutoConfig.for_model(kind, num_local_experts=4, use_cache=False, **sizes, **counts)
    model, ids = hf.AutoModelForCausalLM.from_config(config), torch.randint(99, (2, 23))

    def gradients(implementation):
        model.set_experts_implementation(implementation)
        return named_gradients(model, lambda m: m(ids, labels=ids).loss)

    usual = {name: gradient.clone() for name, gradient in gradients("grouped_mm").items()}
    model.double()
    exact = {name: gradient.clone() for name, gradient in gradients("eager").items()}
    imbrex.optimize(model.float(), compile=compiled)
    with native("grouped_mm", *["scaled_dot_product_attention", "rotary"] * compiled):
        for name, gradient in gradients("grouped_mm").items():
            assert_near(gradient, usual[name], exact[name], name=name)


def test_a_pytorch_without_it_loses_only_this_operator():
    program = """
import torch
del torch._grouped_mm, torch._int_mm
import imbrex, imbrex._cli.bench
assert None not in imbrex._dispatch.routes.ROUTES
with imbrex.profile() as profile:
    imbrex.optimize(torch.nn.Linear(8, 8))(torch.ones(8, 8))
assert profile.native == {"linear": 1}
"""
    subprocess.run([sys.executable, "-c", program], check=True)
