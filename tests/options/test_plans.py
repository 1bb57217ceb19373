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
from marks import slow, slow_but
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
    aliases = [x.view_as(x) if getattr(x, "requires_grad", False) else x for x in inputs]
    return planned._run_graph(*aliases if planned.plans else inputs)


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


def assert_same_bits(monkeypatch, model, batches, context=nullcontext, unplanned=0):
    """Returns the profile of the plans. So many calls of a block may have none."""
    step(model, batches[0], context)  # The first call may only learn whether the padding is read.
    with imbrex.profile() as profile:
        got = [step(model, batch, context) for batch in batches]
    assert "ran as a plan" in str(profile)
    reasons = "operator by operator", "had no plan", "not compiled"
    without = {note: count for note, count in profile._notes.items() if any(words in note for words in reasons)}
    assert sum(without.values()) == unplanned, without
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


def of_family(name, head="ForCausalLM", **settings):
    def built():
        sizes = models.SIZES | {"vocab_size": models.WORDS, "num_key_value_heads": 2, "pad_token_id": 0}
        config = getattr(transformers, f"{name}Config")(**sizes | settings)
        batch = models.vit()[1] if "Image" in head else models.padded_text()
        return getattr(transformers, name + head)(config), batch

    return built


BART = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in [("layers", 2), ("ffn_dim", 56)]}
FAMILIES = {
    "bart": of_family("Bart", "ForConditionalGeneration", **BART, decoder_attention_heads=4),
    "dinov2": of_family("Dinov2", "ForImageClassification", image_size=24, patch_size=6, num_labels=7),
    "gemma2 with a window": of_family("Gemma2", head_dim=8, sliding_window=5),
    "mixtral": of_family("Mixtral", num_local_experts=4),
    "qwen3": of_family("Qwen3", head_dim=8),
    "torch.nn": lambda: (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 56), 2, enable_nested_tensor=False),
        {"src": randn(17, 3, 32)},
    ),
}
CASES |= {name: (build, {}, nullcontext) for name, build in FAMILIES.items()}
QUICK = "vit", "bert with dropout", "gpt2 with a cache", "lora with checkpoints", "int8"


@pytest.mark.parametrize("case", slow_but(QUICK, CASES))
def test_a_plan_has_the_bits_of_its_operators(case, monkeypatch):
    build, options, context = CASES[case]
    model, batch = build()
    unplanned = 4 if "t5" in case else 0  # The first layer of each stack returns the bias that its attention uses.
    assert_same_bits(monkeypatch, imbrex.optimize(model.train(), **options), other_sizes(batch), context, unplanned)


@pytest.mark.parametrize("build", [models.vit, slow(partial(models.bert, 0.1)), slow(models.llama)])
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


@pytest.mark.parametrize("name", slow_but(["edited in place", "draws with stock", "joined"], FORMULAS))
def test_stocks_operators_run_between_the_steps(name, monkeypatch):
    batches = [{"input": x} for x in (randn(3, 5, 12), randn(2, 7, 12), randn(9, 4, 12).transpose(0, 1))]
    assert_same_bits(monkeypatch, imbrex.optimize(stack(FORMULAS[name])), batches)


def test_the_profile_names_the_operator_that_cuts_a_plan():
    model = imbrex.optimize(stack(lambda block, x: block.down(block.up(x).erf())))
    with imbrex.profile() as profile, torch.no_grad():
        model(randn(3, 5, 12))
    assert "Block ran as a plan, which was cut by aten.erf x 1 (2 x)" in str(profile)
    assert profile.native["linear"] == 4


def test_pytorchs_profiler_is_not_shown_the_calls_on_fake_tensors():
    model = imbrex.optimize(stack())
    with torch.autograd.profiler.profile() as profile:
        model(randn(3, 5, 12)).sum().backward()
    names = {event.name for event in profile.function_events}
    assert "aten::sum" in names
    assert names.isdisjoint({"aten::mm", "aten::addmm", "aten::native_dropout"})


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


@pytest.mark.slow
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
