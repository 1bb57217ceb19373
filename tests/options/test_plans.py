"""A plan gives the bits of the same operators called one by one, and is made once it pays."""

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
