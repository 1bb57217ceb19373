"""Step by step, a KV cache behaves as stock's, and whatever changes between two steps counts."""

import copy
import cProfile
import gc
import io
import weakref
from functools import cache, partial

import imbrex
import models
import pytest
import torch
import transformers
from imbrex._graph.dynamo import Tracer
from imbrex._graph.plan.writer import Writer
from imbrex._runtime.native import native
from marks import slow, slow_but
from test_generation import FAMILIES, assert_close, of_family
from torch import nn

pytestmark = pytest.mark.usefixtures("default_routing")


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
