"""A plan gives the bits of the same operators called one by one, and autograd treats it as it treats them."""

import copy
import cProfile
from contextlib import nullcontext
from functools import partial

import imbrex
import models
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from imbrex._graph import readiness
from imbrex._graph.plan import program
from imbrex._graph.plan.planned import Planned
from torch import nn, randn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint


@pytest.fixture(autouse=True)
def _memory_full_of_nan(monkeypatch, tracing_at_once):
    """A step that reads what no step has written then spoils the result."""

    def allocate(sizes, strides, dtype, is_gradient=False):
        tensor = torch.empty_strided(sizes, strides, dtype=dtype)
        tensor.untyped_storage().fill_(255)
        return tensor

    monkeypatch.setattr(program, "ALLOCATORS", [lambda size: allocate([size], [1], torch.uint8), allocate, allocate, 0])


def one_by_one(planned, *inputs):
    """The aliases have autograd sum an input's gradients within the graph first, as a plan does."""
    return planned._run_graph(*(x.view_as(x) if getattr(x, "requires_grad", False) else x for x in inputs))


class OurSums(TorchDispatchMode):
    """A plan takes autograd's own sums too, which add in another order than stock's."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.sum.dim_IntList and args[0].is_floating_point() and args[1]:
            axes = sorted(axis % args[0].dim() for axis in args[1])
            return torch.ops.imbrex.sum(args[0], axes, bool(args[2:] and args[2]))
        return func(*args, **kwargs or {})


def step(model, batch, context=nullcontext):
    torch.manual_seed(1)
    model.zero_grad()
    with context():
        output = model(**batch)
    loss = output.square().sum() if torch.is_tensor(output) else output.loss
    with OurSums():
        loss.backward()
    return [loss.detach(), *(p.grad for p in model.parameters()), torch.get_rng_state()]


def assert_same_bits(monkeypatch, model, batches, context=nullcontext):
    """Returns the profile of the plans."""
    step(model, batches[0], context)  # The first call may only learn whether the padding is read.
    with imbrex.profile() as profile:
        got = [step(model, batch, context) for batch in batches]
    assert "ran as a plan" in str(profile)
    assert not [
        line
        for line in str(profile).splitlines()
        if any(words in line for words in ("operator by operator", "had no plan", "not compiled"))
    ]
    with monkeypatch.context() as patch:
        patch.setattr(Planned, "__call__", one_by_one)
        expected = [step(model, batch, context) for batch in batches]
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    return profile


def with_lora(build, dropout=0.0, bits=None):
    def built():
        model, batch = build()
        model = imbrex.quantize(model, bits=bits) if bits else model
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_dropout=dropout)
        return peft.get_peft_model(model, config), batch

    return built


def with_checkpoints(build):
    def built():
        model, batch = build()
        model.gradient_checkpointing_enable()
        return model, batch

    return built


def with_cache(build):
    def built():
        model, batch = build()
        return model, batch | {"use_cache": True}

    return built


def other_sizes(batch):
    """Returns the batch, and one with fewer and shorter sequences."""
    cut = {name: x[:2, :11] if x.dim() == 2 else x[:2] for name, x in batch.items() if torch.is_tensor(x)}
    return [batch, batch | {name: x.contiguous() for name, x in cut.items()}]


autocast = partial(torch.autocast, "cpu", torch.bfloat16)
CASES = {
    "vit": (models.vit, {}, nullcontext),
    "timm_vit": (models.timm_vit, {}, nullcontext),
    "bert with dropout": (partial(models.bert, 0.1), {}, nullcontext),
    "bert with attention by hand": (partial(models.bert, 0.1, attn_implementation="eager"), {}, nullcontext),
    "gpt2 with a cache": (with_cache(models.gpt2), {}, nullcontext),
    "llama with a cache": (with_cache(models.llama), {}, nullcontext),
    "t5 with a cache": (with_cache(models.t5), {}, nullcontext),
    "padding and checkpoints": (with_checkpoints(partial(models.bert, 0.1)), {"skip_padding": True}, nullcontext),
    "lora with checkpoints": (with_checkpoints(with_lora(models.llama, 0.1)), {"skip_padding": True}, nullcontext),
    "lora on 4 bits under autocast": (with_lora(models.llama, bits=4), {}, autocast),
    "int8": (models.bert, {"precision": "int8", "skip_padding": True}, nullcontext),
    "autocast": (models.llama, {}, autocast),
}


@pytest.mark.parametrize("case", CASES)
def test_a_plan_has_the_bits_of_its_operators(case, monkeypatch):
    build, options, context = CASES[case]
    model, batch = build()
    assert_same_bits(monkeypatch, imbrex.optimize(model.train(), **options), other_sizes(batch), context)


@pytest.mark.parametrize("build", [models.vit, partial(models.bert, 0.1), with_cache(models.llama)])
def test_a_small_model_becomes_one_plan(build, monkeypatch):
    monkeypatch.setattr(readiness, "CALLS_BEFORE_WHOLE", 1)
    monkeypatch.delenv("IMBREX_FORCE")
    model, batch = build()
    step(imbrex.optimize(model.train()), batch)
    profile = assert_same_bits(monkeypatch, model, [batch])
    assert f"{type(model).__name__} ran as a plan" in str(profile)
    assert "Layer" not in str(profile)


def test_an_input_that_int8_cannot_round_is_kept_as_it_is(monkeypatch):
    model = imbrex.optimize(stack(width=64), precision="int8")
    x = randn(3, 128, 64)
    with_outlier = x.clone()
    with_outlier[0, 0] = 1e6
    assert_same_bits(monkeypatch, model, [{"input": each} for each in (x, with_outlier, x)])


class Block(nn.Module):
    def __init__(self, formula, width):
        super().__init__()
        self.up, self.down, self.formula = nn.Linear(width, 2 * width), nn.Linear(2 * width, width), formula

    def forward(self, *args):
        return self.formula(self, *args)


def feed_forward(block, x):
    return x + block.down(F.dropout(F.gelu(block.up(x)), 0.25))


def stack(formula=feed_forward, width=12):
    return nn.Sequential(*(Block(formula, width) for _ in range(2)))


def edited_in_place(block, x):
    hidden = block.up(x)
    hidden[..., :3] *= 2
    hidden[:, 0] = 1.5
    hidden += hidden.mean(-1, keepdim=True)
    return block.down(hidden.relu_())


FORMULAS = {
    "joined": lambda block, x: block.down(torch.cat([x, block.up(x)[..., ::2]], -1)) - torch.stack([x, -x]).sum(0),
    "edited in place": edited_in_place,
    "draws with stock": lambda block, x: feed_forward(block, F.dropout(x) * torch.rand_like(x)),
    "sorted": lambda block, x: block.down(block.up(x).sort(1).values.cumsum(1)),
    "sizes": lambda block, x: block.down(block.up(x)) * torch.arange(x.shape[1] + 1)[1:, None] + x[:, -1:],
    "constant": lambda block, x: block.down(block.up(x)) * torch.tensor([float(at) for at in range(12)]),
    "unused weight": lambda block, x: x * block.up(x).detach().mean() + block.down.bias,
    "checkpoint": lambda block, x: checkpoint(feed_forward, block, F.dropout(x), use_reentrant=False).tanh(),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_stocks_operators_run_between_the_steps(name, monkeypatch):
    batches = [{"input": x} for x in (randn(3, 5, 12), randn(2, 7, 12), randn(9, 4, 12).transpose(0, 1))]
    assert_same_bits(monkeypatch, imbrex.optimize(stack(FORMULAS[name])), batches)


def test_the_profile_names_the_operator_that_cuts_a_plan():
    model = imbrex.optimize(stack(lambda block, x: block.down(block.up(x).erf())))
    with imbrex.profile() as profile, torch.no_grad():
        model(randn(3, 5, 12))
    assert "Block ran as a plan, which was cut by aten.erf x 1 (2 x)" in str(profile)
    assert profile.native["linear"] == 4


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


@pytest.mark.parametrize("build", [models.llama, models.t5, partial(models.llama, num_hidden_layers=5)])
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


def test_a_layer_costs_few_calls_of_python():
    def calls(layers):
        model, batch = models.llama(num_hidden_layers=layers)
        imbrex.optimize(model.train())
        for _ in range(3):
            model(**batch).loss.backward()
        with cProfile.Profile() as profile:
            model(**batch).loss.backward()
        return sum(entry.callcount for entry in profile.getstats())

    assert (calls(5) - calls(2)) / 3 < 250


@pytest.mark.usefixtures("default_routing")
class TestByDefault:
    @staticmethod
    def is_planned(model, x):
        with imbrex.profile() as profile:
            model(x)
        return "ran as a plan" in str(profile)

    def test_tracing_waits_for_enough_work_of_each_kind(self, monkeypatch):
        model, x = imbrex.optimize(stack()), randn(64, 16, 12)
        monkeypatch.setattr(readiness, "ENOUGH_WORK", 3 * 3 * 1024 * sum(p.numel() for p in model.parameters()))
        assert [self.is_planned(model, x) for _ in range(5)] == [False, False, False, True, True]
        assert not self.is_planned(model.eval(), x)

    @pytest.mark.parametrize("depth", [2, 9])
    def test_a_tiny_model_has_plans_by_its_200th_call(self, depth):
        model, x = imbrex.optimize(nn.Sequential(*(Block(feed_forward, 12) for _ in range(depth)))), randn(2, 12)
        for _ in range(198):
            model(x)
        assert self.is_planned(model, x)

    def test_compile_false_never_traces(self, monkeypatch):
        monkeypatch.setenv("IMBREX_FORCE", "1")
        model = imbrex.optimize(imbrex.optimize(imbrex.optimize(stack()), compile=False))
        assert not self.is_planned(model, randn(2, 12))

    def test_a_checkpoint_repeats_a_call_from_before_the_tracing(self, monkeypatch):
        monkeypatch.setattr(readiness, "ENOUGH_CALLS", 1)
        stock, x = stack(), randn(64, 16, 12)
        gradients = []
        for compile in None, False:
            torch.manual_seed(0)
            model = imbrex.optimize(copy.deepcopy(stock), compile=compile)
            sum(checkpoint(model, x, use_reentrant=False).square().sum() for _ in range(3)).backward()
            gradients.append([p.grad for p in model.parameters()])
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)

    def test_a_block_that_cannot_be_traced_gives_no_warning(self, monkeypatch, recwarn):
        monkeypatch.setattr(readiness, "ENOUGH_CALLS", 1)
        model = imbrex.optimize(stack(lambda block, x: x * block.up(x).sum().item() if x.sum() > 0 else x))
        assert not any(self.is_planned(model, randn(2, 12)) for _ in range(3))
        assert not [warning for warning in recwarn if "imbrex" in str(warning.message)]
