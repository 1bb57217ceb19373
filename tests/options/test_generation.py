"""`generate` runs as plans, and gives stock's tokens and logits."""

import copy
from functools import partial

import imbrex
import models
import peft
import pytest
import torch
import transformers
from imbrex._graph import readiness
from marks import slow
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


def kv_cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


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
