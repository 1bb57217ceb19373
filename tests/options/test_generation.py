"""Decoding runs as plans, gives stock's logits, and leaves a KV cache that behaves as stock's."""

import copy
import cProfile
import gc
import io
import weakref
from functools import cache, partial

import imbrex
import models
import peft
import pytest
import torch
import transformers
from imbrex._graph import readiness
from imbrex._graph.dynamo import Tracer
from imbrex._graph.plan.writer import Writer
from imbrex._runtime.native import native
from marks import slow, slow_but
from torch import nn

pytestmark = pytest.mark.usefixtures("default_routing")

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def of_family(name, head="ForCausalLM", **settings):
    sizes = models.SIZES | {"vocab_size": models.WORDS, "num_key_value_heads": 2, "num_hidden_layers": 3}
    config = getattr(transformers, f"{name}Config")(**sizes | {"initializer_range": 0.2, "pad_token_id": 0} | settings)
    return getattr(transformers, name + head)(config)


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


T5 = {"d_kv": 8, "d_ff": 56, "num_hidden_layers": 6, "num_decoder_layers": 6, "decoder_start_token_id": 0}
FAMILIES = {
    "llama": partial(of_family, "Llama"),
    "one head of keys": partial(of_family, "Llama", num_key_value_heads=1),
    "lora": lambda: with_lora(of_family("Llama")),
    "lora on 4 bits": lambda: with_lora(imbrex.quantize(of_family("Llama"), bits=4)),
    "sliding": partial(of_family, "Mistral", sliding_window=6),
    "sliding and full": partial(of_family, "Gemma2", head_dim=8, sliding_window=6, num_hidden_layers=4),
    "attention by hand": partial(of_family, "Llama", attn_implementation="eager"),
    "sinks": partial(of_family, "GptOss", head_dim=8, sliding_window=6, num_local_experts=4, num_experts_per_tok=2),
    "experts": partial(of_family, "Mixtral", num_local_experts=4),
    "gpt2": lambda: models.gpt2(initializer_range=0.2)[0],
    "t5": lambda: of_family("T5", "ForConditionalGeneration", **T5),
}
WAYS = {"greedy": {}, "beams": {"num_beams": 3}, "static": {"cache_implementation": "static"}}


def generate(model, lengths=(5, 2, 3), tokens=8, **options):
    torch.manual_seed(3)
    real = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, models.WORDS, real.shape) * real
    options |= {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 0, "use_cache": True}
    result = model.generate(
        ids, attention_mask=real.long(), output_logits=True, return_dict_in_generate=True, **options
    )
    return result.sequences, torch.stack(result.logits)


def stock_matmuls_in(function):
    with torch.autograd.profiler.profile() as witness:
        function()
    return [event.name for event in witness.function_events if event.name in ("aten::mm", "aten::addmm")]


@pytest.mark.parametrize(
    ("family", "way"),
    [
        ("sliding", "greedy"),
        *(slow(family, way) for family in FAMILIES for way in WAYS if family + way != "slidinggreedy"),
    ],
)
def test_generate_gives_stocks_tokens_from_plans(family, way):
    stock = FAMILIES[family]().eval()
    ours = imbrex.optimize(copy.deepcopy(stock), compile=True)
    for lengths in (5, 2, 3), (4, 1):
        assert_close(generate(ours, lengths, **WAYS[way]), generate(stock, lengths, **WAYS[way]))
    with imbrex.profile() as profile:
        generate(ours, **WAYS[way])
    assert "write KV cache" in str(profile)
    assert "operator by operator" not in str(profile)
    assert "graph of its own" not in str(profile)
    assert not stock_matmuls_in(lambda: generate(ours, **WAYS[way]))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "attention by hand", "sinks"])
def test_no_step_copies_the_keys_for_each_head(family, monkeypatch):
    loop, copied = Loop(imbrex.optimize(FAMILIES[family]().eval(), compile=True)), []
    monkeypatch.setattr(
        Writer, "step", lambda self, step, write=Writer.step: (copied.extend(ranks_copied_by(step)), write(self, step))
    )
    loop.steps()
    assert 4 in copied  # The new keys go into the cache.
    assert 5 not in copied


def ranks_copied_by(step):
    return [len(step.arguments["out"].sizes)] if getattr(step, "operator", "") == "copy" else []


@pytest.mark.slow
def test_whisper_decodes_as_plans():
    sizes = {f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    lengths = {"num_mel_bins": 8, "max_source_positions": 10, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    config = transformers.WhisperConfig(d_model=32, vocab_size=models.WORDS, init_std=0.2, **sizes, **tokens, **lengths)
    stock, sound = transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(2, 8, 20)
    ours, ids = imbrex.optimize(copy.deepcopy(stock), compile=True), torch.randint(models.WORDS, (2, 6))

    @torch.no_grad()
    def decode(model):
        encoded, kv_cache, logits = model.get_encoder()(sound), None, []
        for token in ids.split(1, dim=1):
            output = model(encoder_outputs=encoded, decoder_input_ids=token, past_key_values=kv_cache)
            kv_cache, logits = kv_cache_of(output), [*logits, output.logits]
        return logits

    with imbrex.profile() as profile:
        assert_close(decode(ours), decode(stock))
    assert "write KV cache" in str(profile)


def kv_cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


class Loop:
    """Decodes fixed tokens by hand, after a prompt of three."""

    IDS = torch.randint(3, models.WORDS, (2, 99), generator=torch.Generator().manual_seed(0))

    def __init__(self, model):
        self.model, self.cache = model, transformers.DynamicCache(config=model.config)
        self.step(3)

    @torch.no_grad()
    def step(self, count=1):
        start = self.cache.get_seq_length()
        return self.model(self.IDS[:, start : start + count], past_key_values=self.cache).logits

    def steps(self, count=3):
        return [self.step() for _ in range(count)]


@cache
def traced_pair():
    torch.manual_seed(0)
    stock = of_family("Llama").eval()
    return imbrex.optimize(copy.deepcopy(stock), compile=True), stock


@pytest.fixture
def loops():
    """The models are shared, since tracing takes seconds."""
    pair = [Loop(model) for model in traced_pair()]
    assert_close(*(loop.steps() for loop in pair))
    return pair


def test_the_cache_is_copied_only_when_its_room_is_used_up(loops):
    ours, stock = loops
    addresses = set()
    for _ in range(90):
        assert_close(ours.step(), stock.step())
        addresses.add(ours.cache.layers[1].keys.data_ptr())
    assert len(addresses) == 2
    assert_close(*([layer[:2] for layer in loop.cache] for loop in loops))


@pytest.mark.parametrize("hold", [lambda keys: keys, lambda keys: keys[:, :1], torch.Tensor.detach])
def test_keys_from_an_earlier_step_are_no_part_of_the_cache(loops, hold):
    def after_edit(loop):
        old = hold(loop.cache.layers[1].keys)
        loop.step()
        old.zero_()
        return loop.steps()

    assert_close(*map(after_edit, loops))


def shallow_fork(kv_cache):
    fork = copy.copy(kv_cache)
    fork.layers = [copy.copy(layer) for layer in kv_cache.layers]
    return fork


def saved_and_loaded(kv_cache):
    torch.save(kv_cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("fork", [copy.deepcopy, shallow_fork, saved_and_loaded])
def test_forks_of_a_cache_go_their_own_ways(loops, fork):
    def both_ways(loop):
        other = copy.copy(loop)
        other.cache, other.IDS = fork(loop.cache), loop.IDS.flip(1)
        return [each.step() for _ in range(3) for each in (loop, other)]

    assert_close(*map(both_ways, loops))


EDITS_OF_CACHE = {
    "crop": lambda kv_cache: kv_cache.crop(-2),
    "reorder": lambda kv_cache: kv_cache.reorder_cache(torch.tensor([1, 0])),
    "in place": lambda kv_cache: kv_cache.layers[2].values.mul_(2),
    "data": lambda kv_cache: setattr(kv_cache.layers[2].values, "data", 2 * kv_cache.layers[2].values),
}


@pytest.mark.parametrize("edit", EDITS_OF_CACHE)
def test_an_edit_of_the_cache_counts(loops, edit):
    for loop in loops:
        EDITS_OF_CACHE[edit](loop.cache)
    assert_close(*(loop.steps() for loop in loops))


def test_generate_goes_on_from_a_given_cache_with_plans(loops):
    def continued(loop):
        ids = loop.IDS[:, : loop.cache.get_seq_length() + 1]
        return loop.model.generate(ids, past_key_values=loop.cache, max_new_tokens=3, pad_token_id=0)

    with imbrex.profile() as profile:
        assert torch.equal(*map(continued, loops))
    assert "write KV cache" in str(profile)
    assert "was not compiled" not in str(profile)


def test_the_spare_room_of_a_cache_holds_zeros(loops):
    keys = loops[0].cache.layers[0].keys
    assert torch.empty(0).set_(keys.untyped_storage()).count_nonzero() == keys.count_nonzero()


def test_a_replaced_update_is_called(loops, monkeypatch):
    update = transformers.DynamicLayer.update
    monkeypatch.setattr(transformers.DynamicLayer, "update", lambda self, k, v, *_, **__: update(self, k, 2 * v))
    assert_close(*(Loop(loop.model).steps() for loop in loops))


class Halved(nn.Linear):
    def forward(self, input):
        return super().forward(input) / 2


EDITS_OF_BLOCK = {
    "parameter": lambda block: setattr(block.mlp.up_proj, "weight", nn.Parameter(torch.ones(56, 32))),
    "data": lambda block: setattr(block.mlp.up_proj.weight, "data", torch.ones(32, 56).T),
    "hook": lambda block: block.mlp.up_proj.register_forward_hook(lambda module, args, output: 2 * output),
    "hook on the block": lambda block: block.register_forward_hook(lambda module, args, output: -output),
    "attribute": lambda block: setattr(block.self_attn, "scaling", 2.0),
    "class": lambda block: setattr(block.mlp.up_proj, "__class__", Halved),
    "submodule": lambda block: setattr(block.mlp, "act_fn", nn.Tanh()),
}


@pytest.mark.parametrize("edit", slow_but(["parameter"], EDITS_OF_BLOCK))
def test_a_change_of_a_later_layer_between_two_steps_counts(edit):
    loops = [Loop(copy.deepcopy(model)) for model in traced_pair()]
    assert_close(*(loop.steps() for loop in loops))
    for loop in loops:
        EDITS_OF_BLOCK[edit](loop.model.model.layers[2])
    assert_close(*(loop.steps() for loop in loops))


@pytest.mark.slow
def test_new_code_for_all_layers_counts(loops, monkeypatch):
    monkeypatch.setattr(type(loops[0].model.model.layers[0].mlp), "forward", lambda self, x: x.tanh())
    assert_close(*(loop.steps() for loop in loops))


SETTINGS, IS_NEGATED = {"is_negated": False}, False


class Switched(nn.Linear):
    is_negated = False

    def forward(self, input):
        is_negated = SETTINGS["is_negated"] or IS_NEGATED or Switched.is_negated
        return -super().forward(input) if is_negated else super().forward(input)


SWITCHES = {
    "global": lambda is_on: globals().update(IS_NEGATED=is_on),
    "in a global dict": lambda is_on: SETTINGS.update(is_negated=is_on),
    "in a class": lambda is_on: setattr(Switched, "is_negated", is_on),
}


class Switching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(Switched(8, 8), nn.Tanh()) for _ in range(3))

    def forward(self, x, switch, negated_layer):
        for place, layer in enumerate(self.layers):
            switch(place == negated_layer)
            x = layer(x)
        return x


@pytest.mark.parametrize("rows", [2, slow(2048)])
@pytest.mark.parametrize("switch", slow_but(["global"], SWITCHES))
@torch.no_grad()
def test_what_a_model_changes_between_its_layers_counts(switch, rows):
    stock, x = Switching().eval(), torch.randn(rows, 8)
    ours = imbrex.optimize(copy.deepcopy(stock), compile=True)
    for negated_layer in None, None, 1, 0, None:
        assert_close(*(model(x, SWITCHES[switch], negated_layer) for model in (ours, stock)))


@torch.no_grad()
def test_only_the_first_layer_of_a_large_step_has_its_guards_checked(monkeypatch):
    model, x = imbrex.optimize(Switching().eval(), compile=True), torch.randn(2048, 8)
    step, checks = partial(model, x, SWITCHES["global"], None), []
    for _ in range(4):  # By then its calls have shown that they have no padding.
        step()
    monkeypatch.setattr(
        Tracer, "find", lambda *args, find=Tracer.find, **kwargs: checks.append(1) or find(*args, **kwargs)
    )
    step()
    assert len(checks) == 1


@pytest.mark.slow
def test_layers_may_have_any_order_in_the_cache():
    stock = of_family("Llama").eval()
    ours = imbrex.optimize(copy.deepcopy(stock), compile=True)
    for model in ours, stock:
        model.model.layers[1].self_attn.layer_idx, model.model.layers[2].self_attn.layer_idx = 2, 1
    assert_close(Loop(ours).steps(), Loop(stock).steps())
    for model in ours, stock:
        model.model.layers[1].self_attn.layer_idx, model.model.layers[2].self_attn.layer_idx = 1, 2
    assert_close(Loop(ours).steps(), Loop(stock).steps())


@pytest.mark.slow
def test_an_attribute_of_a_hooks_function_counts():
    def steered(model):
        def steer(module, args, output):
            return output * steer.strength

        steer.strength, loop = 2.0, Loop(copy.deepcopy(model))
        loop.model.model.layers[2].mlp.register_forward_hook(steer)
        before = loop.steps()
        steer.strength = 0.0
        return before, loop.steps()

    assert_close(*map(steered, traced_pair()))


@torch.no_grad()
def test_a_cache_may_be_initialised_ahead(loops):
    def after_prompt(model):
        kv_cache = transformers.DynamicCache(config=model.config)
        kv_cache.early_initialization(2, 2, 8, torch.float32, torch.device("cpu"))
        return [model(ids, past_key_values=kv_cache).logits for ids in Loop.IDS[:, :4].split(3, dim=1)]

    assert_close(*(after_prompt(loop.model) for loop in loops))


class OwnBlock(nn.Module):
    def __init__(self, index, finish):
        super().__init__()
        self.index, self.finish, self.project, self.edits = index, finish, nn.Linear(8, 24), {"scale": 2.0}

    def forward(self, x, kv_cache):
        query, key, value = self.project(x)[:, None].chunk(3, -1)
        mixed = nn.functional.scaled_dot_product_attention(query, *kv_cache.update(key, value, self.index))
        return self.finish(self, x, mixed[:, 0], kv_cache)


def catching(block, x, mixed, kv_cache):
    try:
        return mixed + kv_cache.layers[block.index].keys.shape[2]
    except Exception:
        return mixed


class OwnModel(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.layers = nn.ModuleList(OwnBlock(index, finish) for index in range(3))

    def forward(self, x, kv_cache):
        x = x.clone()
        for layer in self.layers:
            x = layer(x, kv_cache)
        return x


FINISHES = {
    "catches an error": catching,
    "adds in place": lambda block, x, mixed, kv_cache: x.add_(mixed),
    "reads a dict": lambda block, x, mixed, kv_cache: mixed * block.edits.get("scale", 1) + block.edits.get("shift", 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("finish", FINISHES)
@torch.no_grad()
def test_a_block_of_ones_own(finish):
    def decode(model):
        kv_cache = transformers.DynamicCache()
        results = [model(token, kv_cache) for token in tokens[:-1]]
        model.layers[2].edits["shift"] = model.layers[2].edits.pop("scale")
        return results, model(tokens[-1], kv_cache)

    stock, tokens = OwnModel(FINISHES[finish]).eval(), torch.randn(5, 2, 1, 8)
    assert_close(decode(imbrex.optimize(copy.deepcopy(stock), compile=True)), decode(stock))


@pytest.mark.slow
@torch.no_grad()
def test_a_static_caches_length_changes_with_its_update():
    class Counting(OwnBlock):
        def forward(self, x, kv_cache):
            length = kv_cache.get_seq_length(self.index)
            return length * 0.1 + super().forward(x, kv_cache) * length

    def decode(model):
        kv_cache = transformers.StaticCache(transformers.LlamaConfig(num_hidden_layers=3), max_cache_len=8)
        return [model(token, kv_cache) for token in tokens]

    stock, tokens = OwnModel(None).eval(), torch.randn(5, 2, 1, 8)
    stock.layers = nn.ModuleList(Counting(index, lambda block, x, mixed, kv_cache: mixed) for index in range(3))
    with imbrex.profile() as profile:
        assert_close(decode(imbrex.optimize(copy.deepcopy(stock), compile=True)), decode(stock))
    assert "write KV cache" in str(profile)


@pytest.mark.slow
def test_a_decoding_layer_costs_few_calls_of_python():
    def calls(layers):
        loop = Loop(imbrex.optimize(of_family("Llama", num_hidden_layers=layers).eval(), compile=True))
        loop.steps()
        with cProfile.Profile() as profile:
            loop.step()
        return sum(entry.callcount for entry in profile.getstats())

    assert (calls(6) - calls(2)) / 4 < 90


@pytest.mark.slow
def test_decoding_keeps_neither_a_cache_nor_a_replaced_weight_alive():
    loop = Loop(imbrex.optimize(of_family("Llama").eval(), compile=True))
    for _ in range(2):  # Dynamo may keep what it has traced with.
        loop = Loop(loop.model)
        loop.steps()
    layer = loop.model.model.layers[2].mlp.up_proj
    references = weakref.ref(layer.weight), weakref.ref(loop.cache), weakref.ref(loop.cache.layers[2].keys)
    layer.weight, loop.cache = nn.Parameter(layer.weight.detach()), None
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.slow
def test_with_no_option_decoding_gets_plans_after_some_steps(monkeypatch):
    monkeypatch.setattr(readiness, "ENOUGH_CALLS", 4)
    stock = of_family("Llama").eval()
    with imbrex.profile() as profile:
        assert_close(generate(imbrex.optimize(copy.deepcopy(stock))), generate(stock))
    assert "is not traced yet" in str(profile)
    assert "write KV cache" in str(profile)


def test_untraced_decoding_multiplies_with_our_kernels():
    stock = of_family("Llama").eval()
    ours = imbrex.optimize(copy.deepcopy(stock), compile=False)
    assert_close(generate(ours), generate(stock))
    assert not stock_matmuls_in(lambda: generate(ours))


def test_a_patch_of_all_linear_layers_counts_in_untraced_decoding(monkeypatch):
    stock, forward = of_family("Llama").eval(), nn.Linear.forward
    ours = imbrex.optimize(copy.deepcopy(stock), compile=False)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, input: forward(self, input) / 2)
    assert_close(generate(ours), generate(stock))


@pytest.mark.slow
@pytest.mark.parametrize("is_training", [False, True])
def test_generation_follows_the_training_of_adapters(is_training):
    model = imbrex.optimize(with_lora(of_family("Llama")), compile=True)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    for _ in range(2):
        tokens, _ = got = generate(model.train(is_training))
        assert_close(got, generate(imbrex.restore(copy.deepcopy(model))))
        model.train()(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()


class TestKeptWeights:
    """A result at int8 has to be that of a model whose weights were never kept."""

    @pytest.fixture
    def loop(self):
        model = of_family("Llama", hidden_size=128, intermediate_size=256).eval()
        loop = Loop(imbrex.optimize(model, precision="int8", compile=False))
        loop.steps()
        found = native.resident_statistics().found
        loop.step()
        assert native.resident_statistics().found > found
        return loop

    @staticmethod
    def assert_is_fresh(loop, run):
        other = copy.copy(loop)
        other.cache = copy.deepcopy(loop.cache)
        got = run(loop)
        imbrex.empty_cache()
        assert torch.equal(got, run(other))

    def test_one_value_that_is_changed_in_place_counts_at_the_next_step(self, loop):
        with torch.no_grad():
            loop.model.lm_head.weight[37, 41] += 5
        self.assert_is_fresh(loop, Loop.step)

    def test_so_does_one_of_a_new_parameter(self, loop):
        loop.model.lm_head.weight = nn.Parameter(loop.model.lm_head.weight.detach().clone())
        loop.steps()
        self.test_one_value_that_is_changed_in_place_counts_at_the_next_step(loop)

    def test_a_fused_optimisers_step_on_one_row_counts_at_the_next_step(self, loop):
        weight = loop.model.lm_head.weight
        weight.grad = torch.zeros_like(weight).index_fill_(0, torch.tensor([37]), 1)
        torch.optim.SGD([weight], lr=1, fused=True).step()
        self.assert_is_fresh(loop, Loop.step)

    def test_a_cropped_cache_begins_a_new_sequence(self, loop):
        loop.model.lm_head.weight.data[37, 41] += 5
        loop.cache.crop(-2)
        self.assert_is_fresh(loop, Loop.step)

    def test_an_update_through_data_counts_at_the_next_step(self, loop):
        loop.model.lm_head.weight.data.mul_(2)
        self.assert_is_fresh(loop, Loop.step)

    def test_one_value_that_is_changed_through_data_counts_in_the_next_sequence(self, loop):
        loop.model.lm_head.weight.data[37, 41] += 5
        self.assert_is_fresh(loop, lambda loop: Loop(loop.model).step())
