"""Autograd, edits in place, odd operators and a KV cache meet a traced block as they meet stock's."""

import copy
from functools import partial

import imbrex
import models
import pytest
import torch
import torch.nn.functional as F
import transformers
from imbrex._graph import readiness
from marks import slow
from test_plans import _memory_full_of_nan, autocast, feed_forward, stack, step  # noqa: F401
from torch import nn, randn
from torch.utils.checkpoint import checkpoint


def pair(formula=lambda block, x: x + block.down(F.gelu(block.up(x)))):
    stock = stack(formula)
    return imbrex.optimize(copy.deepcopy(stock)), stock.double()


def assert_like_stock(use, formula=None):
    ours, stock = pair(*[formula] * bool(formula))
    x = randn(3, 5, 12)
    got, expected = use(ours, x.clone().requires_grad_()), use(stock, x.double().requires_grad_())
    torch.testing.assert_close(got, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


def test_a_second_derivative():
    def use(model, x):
        (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [x, *model.parameters()])

    assert_like_stock(use)


def test_a_second_derivative_has_the_masks_of_the_first():
    model, x = imbrex.optimize(stack()), randn(3, 5, 12, requires_grad=True)
    loss = model(x).square().sum()
    state = torch.get_rng_state()
    planned, repeated = (torch.autograd.grad(loss, x, retain_graph=True, create_graph=flag) for flag in (False, True))
    torch.testing.assert_close(repeated, planned)
    assert torch.get_rng_state().equal(state)


def test_a_batch_of_gradients():
    douts = randn(4, 3, 5, 12)
    assert_like_stock(lambda model, x: torch.autograd.grad(model(x), x, douts.to(x.dtype), is_grads_batched=True))


def test_gradients_that_lie_in_other_ways():
    def use(model, x):
        y = model(x)
        losses = y.sum(), y.mT.contiguous().square().sum(), torch.cat([y, x], -1).square().sum()
        return [torch.autograd.grad(loss, [x, *model.parameters()], retain_graph=True) for loss in losses]

    assert_like_stock(use)


@pytest.mark.parametrize("are_tied", [False, True])
def test_results_with_backward_passes_of_their_own(are_tied):
    def two_results(block, x):
        hidden = block.up(x)
        return hidden, block.down(hidden if are_tied else torch.cat([x, x], -1))

    def use(model, x):
        first, second = model[0](x)
        first.square().sum().backward(retain_graph=are_tied)
        assert model[0].down.weight.grad is None
        second.square().sum().backward()
        return [x.grad, *(p.grad for p in model[0].parameters())]

    assert_like_stock(use, two_results)


def attend(block, x):
    weights = (block.up(x)[..., :12] @ x.mT).softmax(-1)
    return weights @ x, weights


@pytest.mark.parametrize("formula", [attend, lambda block, x: (block.down(hidden := block.up(x)), hidden)])
def test_a_result_that_another_is_computed_from_gets_its_gradient(formula):
    def use(model, x):
        last, inner = model[0](x)
        inner.retain_grad()
        inner.register_hook(lambda gradient: 3 * gradient)
        last.square().sum().backward()
        return inner.grad, x.grad

    assert_like_stock(use, formula)


def test_the_logits_of_a_model_that_is_traced_whole_get_their_gradient(monkeypatch):
    monkeypatch.setattr(readiness, "CALLS_BEFORE_WHOLE", 1)
    monkeypatch.delenv("IMBREX_FORCE")
    stock, batch = models.vit()
    ours, gradients = imbrex.optimize(copy.deepcopy(stock)), []
    with imbrex.profile() as profile:
        for model in stock, ours, ours:
            output = model(**batch)
            gradients.append(torch.autograd.grad(output.loss, output.logits))
    assert "ViTForImageClassification ran as a plan" in str(profile)
    torch.testing.assert_close(gradients[2], gradients[0])


def test_asking_for_the_gradient_of_a_kv_cache_is_an_error():
    model, batch = models.llama()
    output = imbrex.optimize(model)(**batch, use_cache=True)
    cache = next(value for value in output.values() if isinstance(value, transformers.Cache))
    values, weight = cache.layers[0].values, model.model.embed_tokens.weight
    for ask in (
        lambda: torch.autograd.grad(output.loss, values, allow_unused=True),
        lambda: torch.autograd.grad(output.loss + values.sum(), [weight, values]),
        lambda: torch.autograd.grad(output.loss + values.sum(), [torch.autograd.graph.get_gradient_edge(values)]),
        lambda: output.loss.backward(inputs=[values]),
    ):
        with pytest.raises(RuntimeError, match="KV cache is asked for its gradient"):
            ask()
    assert torch.autograd.grad(output.loss + values.sum(), weight, retain_graph=True)[0].any()
    values.retain_grad()
    with pytest.raises(RuntimeError, match="KV cache has a hook or retains"):
        output.loss.backward()


def test_an_input_behind_an_unused_result_is_left_alone():
    def use(model, x):
        other = x.detach().requires_grad_()
        side = other.tanh()
        model[0](x, side)[0].sum().backward()
        side.sum().backward()
        return x.grad, other.grad

    assert_like_stock(use, lambda block, x, side: ((hidden := block.down(block.up(x).tanh())) * 2, hidden * side))


def test_another_librarys_operator_keeps_its_own_backward_pass():
    scale = [1.0]
    reverse = torch.library.custom_op("imbrex_tests::reverse", mutates_args=(), schema="(Tensor x) -> Tensor")(
        lambda x: x.clone()
    )
    reverse.register_fake(torch.empty_like)
    reverse.register_autograd(lambda ctx, gradient: -scale[0] * gradient)

    def use(model, x):
        gradients = []
        for scale[0] in 1.0, 10.0:
            gradients += torch.autograd.grad(model(x).square().sum(), x)
        return gradients

    with imbrex.profile() as profile:
        assert_like_stock(use, lambda block, x: x + block.down(reverse(block.up(x))))
    assert "The plan of Block was cut by imbrex_tests.reverse" in str(profile)
    assert "Block ran as a plan" in str(profile)


def with_jitter(block, x):
    gram = x @ x.mT
    try:
        return torch.linalg.cholesky(gram) @ x
    except RuntimeError:
        return torch.linalg.cholesky(gram + torch.eye(5, dtype=x.dtype)) @ x


def clamped_unless_traced(block, x):
    is_large = not torch.compiler.is_compiling() and x.abs().max() > 100
    return block.down(block.up(x.clamp(-100, 100) if is_large else x))


@pytest.mark.parametrize(("formula", "factor"), [(with_jitter, 0), (clamped_unless_traced, 1e4)])
def test_a_branch_that_the_first_call_did_not_take(formula, factor):
    assert_like_stock(lambda model, x: [model[0](x), model[0](x * factor) / max(1, factor)], formula)


def test_the_trial_leaves_no_history_on_an_input():
    def accumulate(block, x, total):
        total += block.down(block.up(x))
        return x * 2

    def use(model, x):
        model[0](x, total := torch.zeros_like(x))
        return torch.autograd.grad(total.square().sum(), model[0].up.weight)

    assert_like_stock(use, accumulate)


def turned(block, x):
    pairs = torch.view_as_complex(block.up(x).unflatten(-1, (12, 2)))
    return block.down(torch.view_as_real(pairs * 2j * pairs.detach()).flatten(2))


ODD_FORMULAS = {
    "complex": turned,
    "jvp": lambda block, x: torch.func.jvp(lambda t: block.down(block.up(t).tanh()), (x,), (x,))[1],
    "frozen filters": lambda block, x: F.conv1d(x.mT, block.up.weight.detach()[:12, :, None], block.down.bias).mT,
    "batch norm": lambda block, x: (
        F.batch_norm(x.detach().mT, x[0, 0].detach(), x[0, 1].detach().exp(), block.down.bias).mT + x
    ),
    "padded": lambda block, x: F.pad(block.down(block.up(x)), (0, 0, 0, -x.shape[1] % 4))[:, : x.shape[1]] * 2,
}


@pytest.mark.parametrize("name", ODD_FORMULAS)
def test_operators_whose_fake_forms_fall_short(name):
    def use(model, x):
        y = model(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()], allow_unused=True)

    assert_like_stock(use, ODD_FORMULAS[name])


def test_a_norm_whose_statistics_have_another_type_under_autocast():
    stock = stack(lambda block, x: block.down(F.group_norm(block.up(x).mT, 2, block.up.bias, block.up.bias).mT))
    batch = {"input": randn(3, 5, 12)}
    got, expected = (step(model, batch, autocast) for model in (imbrex.optimize(copy.deepcopy(stock)), stock))
    assert all((a - b).norm() < 0.1 * b.norm() for a, b in zip(got[:-1], expected[:-1], strict=True))


def test_lazy_modules_get_weights_of_their_own():
    model = nn.Sequential(*(nn.Sequential(nn.LazyLinear(8), nn.GELU()) for _ in range(2)))
    imbrex.optimize(model)(randn(2, 8))
    assert not model[0][0].weight.equal(model[1][0].weight)


def test_an_input_that_no_gradient_needs_may_be_edited():
    def use(model, x):
        model.requires_grad_(False)
        given = x * 2
        y = model(given)
        given += 1
        return torch.autograd.grad((y * given).sum(), x)

    assert_like_stock(use)


def test_an_edit_of_what_the_backward_pass_reads_is_an_error():
    for edit in (lambda model, x: model[1].down.weight.mul_(2)), (lambda model, x: x.mul_(2)):
        model, x = pair()[0], randn(3, 5, 12)
        loss = model(x).sum()
        with torch.no_grad():
            edit(model, x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_second_backward_pass_is_an_error():
    loss = pair()[0](randn(3, 5, 12)).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_checkpoint_in_a_block_saves_little_and_skips_its_last_matmul():
    def saved_bytes_and_matmuls(formula):
        model, sizes = imbrex.optimize(stack(formula), compile=True), []

        def pack(tensor):
            sizes.append(tensor.nbytes)
            return tensor

        with imbrex.profile() as profile:
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                y = model(randn(8, 32, 12, requires_grad=True))
            y.sum().backward()
        return sum(sizes), sum(effort.flops for effort in profile._efforts.values()) / (2 * 2 * 8 * 32 * 12 * 24)

    plain = saved_bytes_and_matmuls(feed_forward)
    checkpointed = saved_bytes_and_matmuls(lambda block, x: checkpoint(feed_forward, block, x, use_reentrant=False))
    assert checkpointed[0] < plain[0] / 4
    assert (plain[1], checkpointed[1]) == (6, 7)


@pytest.mark.parametrize("build", [slow(models.t5), partial(models.llama, num_hidden_layers=5)])
def test_the_kv_cache_is_stocks_and_decoding_goes_on_from_it(build):
    stock, batch = build()
    ours = imbrex.optimize(copy.deepcopy(stock))

    def cached_and_next(model):
        output = model(**batch, use_cache=True)
        cache = next(value for value in output.values() if isinstance(value, transformers.Cache))
        layers = [[each for each in layer if each is not None] for layer in cache]
        gradients = torch.autograd.grad(layers[-1][0].square().sum(), model.get_input_embeddings().weight)
        token = batch["input_ids"][:, :1]
        more = {"decoder_input_ids": token, "input_ids": batch["input_ids"]} if "t5" in str(type(model)) else {}
        return layers, gradients, model(**{"input_ids": token} | more, past_key_values=cache).logits

    with imbrex.profile() as profile:
        got = cached_and_next(ours)
    torch.testing.assert_close(got, cached_and_next(stock), rtol=1e-4, atol=1e-4)
    assert "(backward) ran as a plan" in str(profile)


def test_a_cache_that_only_seems_empty_is_read():
    stock, batch = models.llama()
    ours = imbrex.optimize(copy.deepcopy(stock))

    def twice(model):
        cache = transformers.DynamicCache(config=model.config)
        return [model(batch["input_ids"], past_key_values=cache, use_cache=True).logits for _ in range(2)]

    torch.testing.assert_close(twice(ours), twice(stock), rtol=1e-4, atol=1e-4)
