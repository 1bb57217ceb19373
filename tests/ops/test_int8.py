"""Products in int8. IMBREX_FORCE=1 makes every CPU target round, with or without a unit for it."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import imbrex
import models
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import CPU_FLAGS, both_ways, gradients
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

ERROR = 1.2e-2  # on Gaussian operands


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, x):
        return self.layer(x)


def in_int8(*args):
    with imbrex.precision("int8"):
        return imbrex.functional.linear(*args)


def error(got, exact, dim=None):
    return ((got - exact).norm(dim=dim) / exact.norm(dim=dim)).max().item()


def errors(*args, upstream=None):
    exact = both_ways(F.linear, [arg.double() for arg in args], upstream=upstream)
    return [error(*pair) for pair in zip(both_ways(in_int8, args, upstream=upstream), exact, strict=True)]


def matrix(rows, columns, layout):
    return {"rows": randn(rows, columns), "columns": randn(columns, rows).T, "gaps": randn(rows, 2 * columns)[:, ::2]}[
        layout
    ]


SIZES, LAYOUTS = st.integers(20, 600), st.sampled_from(["rows", "columns", "gaps"])


@settings(max_examples=40)
@given(SIZES, SIZES, SIZES, LAYOUTS, LAYOUTS, LAYOUTS)
def test_any_shape_and_layout(tokens, inputs, outputs, of_input, of_weight, of_upstream):
    torch.manual_seed(0)
    layer = matrix(tokens, inputs, of_input), matrix(outputs, inputs, of_weight), randn(outputs)
    *products, bias = errors(*layer, upstream=matrix(tokens, outputs, of_upstream))
    assert min(products) > 1e-3
    assert max(products) < ERROR
    assert bias < 1e-5


def test_16_bit_operands():
    assert max(errors(randn(300, 260).bfloat16(), randn(140, 260).bfloat16())) < 1.2 * ERROR


def test_a_weight_whose_rows_share_a_large_mean():
    """As an output layer's do. The mean moves all of a token's logits alike, and must not take their digits."""
    x, weight = randn(200, 256), randn(3000, 256) + 10 * randn(256)
    got, exact = in_int8(x, weight), F.linear(x, weight)
    assert error(got - got.mean(1, True), exact - exact.mean(1, True)) < 1.5 * ERROR


def test_the_guard_takes_over_where_a_row_would_be_too_wrong():
    x, weight = randn(512, 256).T, randn(256, 512)  # An input that lies by rows would be spared the guard.
    x[5, 7], weight[:, 7] = 1e6, 0  # it takes all the digits of its block, and adds nothing
    with imbrex.profile() as profile:
        assert error(in_int8(x, weight), F.linear(x, weight), dim=1) < 0.05
    assert 0 < profile.guarded_share < 0.2
    assert "ran in int8" in str(profile)


def test_a_token_with_massive_activations_is_not_rounded():
    x, weight = randn(256, 512), randn(256, 512)
    x[100] *= 500
    x[200:] = 0  # as padding may be
    with imbrex.profile() as profile:
        assert error(in_int8(x, weight)[100], F.linear(x, weight)[100]) < 1e-5
    assert 0 < profile.guarded_share < 0.07


def test_the_input_is_saved_in_8_bits():
    x, weight, saved = randn(1024, 512), randn(64, 512, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
        in_int8(x, weight)
    assert sum(saved) < 0.3 * x.nbytes


@pytest.mark.parametrize("padding", [1e2, 1e3, -1e4, 1e30, float("nan"), float("inf")])
@pytest.mark.parametrize("features", [slice(None), slice(0, None, 2)], ids=["all", "some"])
def test_what_rows_with_no_gradient_hold_does_not_spoil_the_weights(padding, features):
    x, weight, upstream = randn(512, 256), randn(256, 256, requires_grad=True), randn(512, 256)
    x[300:, features], upstream[300:] = padding, 0
    in_int8(x, weight).backward(upstream)
    assert error(weight.grad, upstream[:300].T @ x[:300]) < 0.05


@pytest.mark.parametrize("size", [10, 100, 1e3, 1e6])
@pytest.mark.parametrize("tokens", [slice(128, None), slice(0, None, 2), slice(5, 6)], ids=["most", "half", "one"])
def test_outliers_do_not_spoil_a_column_of_the_weights_gradient(size, tokens):
    x, weight, upstream = randn(512, 256), randn(256, 256, requires_grad=True), randn(512, 256)
    x[tokens, [7, 100]] *= size
    in_int8(x, weight).backward(upstream)
    assert error(weight.grad, upstream.T @ x, dim=0) < 0.06  # The guard bounds the expected error by 0.05.


def test_batched_gradients_are_refused():
    weight = randn(64, 64, requires_grad=True)
    with pytest.raises(RuntimeError, match="takes no batched gradients"):
        torch.autograd.grad(in_int8(randn(64, 64), weight), weight, randn(2, 64, 64), is_grads_batched=True)


def test_a_second_derivative_is_refused():
    weight = randn(64, 64, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(in_int8(randn(64, 64), weight).square().sum(), weight, create_graph=True)


def test_bits_do_not_depend_on_threads():
    args, results = (randn(530, 300), randn(410, 300), randn(410)), []
    for threads in 1, 2, 7:
        torch.set_num_threads(threads)
        results.append(both_ways(in_int8, args))
    torch.testing.assert_close(results[:-1], results[1:], rtol=0, atol=0)


@pytest.mark.usefixtures("default_routing")
def test_unforced_it_is_used_only_where_there_is_a_unit():
    """Without VNNI, x86 still multiplies bytes in the forward product."""
    has_unit = {"avx512": "avx512_vnni", "avx2": "avx_vnni", "neon": "asimddp"}.get(imbrex.target()) in CPU_FLAGS
    has_bytes = has_unit or imbrex.target() in ("avx2", "avx512")
    with imbrex.profile() as profile:
        forward, *backward = errors(randn(512, 512), randn(512, 512))
    assert (profile.int8_share > 0, profile.int8_share == 1) == (has_bytes, has_unit)
    assert forward < (ERROR if has_bytes else 1e-3)
    assert max(backward) < (ERROR if has_unit else 1e-3)


def wide_llama():
    return models.llama(hidden_size=128, intermediate_size=256)


@pytest.mark.parametrize("options", [{}, {"compile": True, "fuse_loss": True}], ids=["eager", "fused"])
def test_a_model_rounds_alike_when_it_is_checkpointed(options):
    model, batch = wide_llama()
    exact = gradients(copy.deepcopy(model), loss := lambda m: m(**batch).loss)
    with imbrex.profile() as profile:
        got = gradients(imbrex.optimize(model, precision="int8", **options), loss)
    assert profile.int8_share > 0.9
    assert 1e-3 < error(got, exact) < 0.05
    model.gradient_checkpointing_enable()
    assert torch.equal(gradients(model, loss), got)


def test_a_block_holds_for_a_recomputation_after_it():
    def loss(model):
        with imbrex.precision("int8"):
            return model(**batch).loss

    model, batch = wide_llama()
    expected = gradients(imbrex.optimize(model), loss)
    model.gradient_checkpointing_enable()
    assert torch.equal(gradients(model, loss), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("ahead", "back"), [("int8", "highest"), (None, "int8"), ("int8", None)])
def test_a_recomputation_ignores_the_block_round_backward(reentrant, ahead, back):
    def weight_gradient(call):
        with torch.autograd.graph.save_on_cpu(), imbrex.precision(ahead) if ahead else nullcontext():
            loss = call(x).square().sum()
        with imbrex.precision(back) if back else nullcontext():
            model.zero_grad()
            loss.backward()
        return model[0].weight.grad

    model, x = imbrex.optimize(nn.Sequential(nn.Linear(64, 64), nn.Tanh())), randn(64, 64, requires_grad=True)
    assert torch.equal(weight_gradient(lambda x: checkpoint(model, x, use_reentrant=reentrant)), weight_gradient(model))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("source", ["block", "model"])
def test_a_recomputation_on_another_thread_has_its_forward_passs_precision(reentrant, source):
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    imbrex.optimize(model, precision="int8" if source == "model" else None)
    x = randn(64, 64, requires_grad=True)
    with imbrex.precision("int8" if source == "block" else "highest"):
        expected = torch.autograd.grad(model(x).square().sum(), x)[0]
        loss = checkpoint(model, x, use_reentrant=reentrant).square().sum()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(loss.backward).result()
    assert torch.equal(x.grad, expected)


@pytest.mark.parametrize("backend", ["imbrex", "aot_eager"])
def test_a_model_that_is_compiled_in_place_keeps_its_precision(backend):
    model, x = imbrex.optimize(Projection(), precision="int8"), randn(64, 64)
    expected = model(x)
    model.compile(backend=backend)
    assert torch.equal(model(x), expected)


def test_a_submodules_precision_holds_in_a_compiled_block():
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(2)))
    x = randn(64, 64)
    exact = blocks(x)
    assert error(imbrex.optimize(blocks, precision="int8", compile=True)(x), exact) > 1e-3
    for block in blocks:
        imbrex.optimize(block[0], precision="highest")
    assert error(blocks(x), exact) < 1e-5


def test_a_models_precision_is_its_own():
    narrow, other = imbrex.optimize(nn.Linear(64, 64), precision="int8"), imbrex.optimize(nn.Linear(64, 64))
    x = randn(64, 64)
    with imbrex.precision("highest"):
        assert error(narrow(x), F.linear(x, *narrow.parameters())) > 1e-3
    assert error(other(x), F.linear(x, *other.parameters())) < 1e-6


@pytest.mark.parametrize("name", ["int4", 8, None])
def test_a_wrong_name_is_refused(name):
    with pytest.raises(ValueError, match="'highest', 'high', 'int8', 'fp8'"):
        imbrex.precision(name)
