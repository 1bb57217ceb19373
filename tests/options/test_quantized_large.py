"""What a large model needs: quantised embeddings and output layers, and loading and merging in little memory."""

import copy
import re
from pathlib import Path
from types import SimpleNamespace

import imbrex
import models
import peft
import pytest
import safetensors.torch
import torch
import transformers
from imbrex._quantize import checkpoint, quantizer, spilling
from imbrex._quantize.weight import QuantizedWeight
from marks import only_on_linux
from models import widened
from reference import gradients, native
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:imbrex. a quantised layer that is written to")

BOTH = {"embeddings": True, "output_layer": True}


def untied_llama():
    return models.llama(tie_word_embeddings=False)


def tables_of(model):
    return model.get_input_embeddings().weight, model.get_output_embeddings().weight


@pytest.mark.parametrize("option", BOTH)
@pytest.mark.parametrize("is_tied", [False, True])
def test_each_is_taken_on_request_and_tied_ones_together(option, is_tied):
    model = imbrex.quantize(models.llama(tie_word_embeddings=is_tied)[0], bits=4)
    assert QuantizedWeight not in map(type, tables_of(model))
    embeddings, head = tables_of(imbrex.quantize(model, bits=8, **{option: True}).double().float())
    assert (embeddings is head) == is_tied
    assert [type(each) is QuantizedWeight for each in (embeddings, head)] == [is_tied or option == o for o in BOTH]


def test_a_request_that_cannot_be_met_is_refused():
    for option in BOTH:
        with pytest.raises(ValueError, match=f"{option}=True needs"):
            imbrex.quantize(models.mlp(), **{option: True})
        with pytest.raises(TypeError, match=f"{option} must be True or False"):
            imbrex.QuantizationConfig(**{option: 8})


@pytest.mark.parametrize("build", [models.llama, untied_llama, models.gpt2, models.bert, models.t5])
def test_they_are_loaded_saved_and_loaded_again(build, tmp_path):
    model, batch = build()
    model.save_pretrained(tmp_path / "wide")
    loaded = type(model).from_pretrained(tmp_path / "wide", quantization_config=imbrex.QuantizationConfig(**BOTH))
    loaded.save_pretrained(tmp_path / "narrow")
    again, report = type(model).from_pretrained(tmp_path / "narrow", output_loading_info=True)
    assert not any(report.values())
    is_tied = len(set(map(id, tables_of(imbrex.quantize(model.eval(), **BOTH))))) == 1
    saved = safetensors.torch.load_file(tmp_path / "narrow/model.safetensors").values()
    assert sum(entry.dim() > 1 and len(entry) == models.WORDS for entry in saved) == 2 - is_tied
    for each in loaded, again, type(model).from_pretrained(tmp_path / "narrow", config=model.config):
        assert len(set(map(id, tables_of(each)))) == 2 - is_tied
        assert_close(each.state_dict(), model.state_dict(), rtol=0, atol=0)
        with native() as profile:
            logits = each(**batch).logits
        assert not profile.native["dequantize"]
        assert_close(logits, widened(model)(**batch).logits)


def test_an_embedding_says_that_it_is_of_a_new_format():
    state = imbrex.quantize(nn.Embedding(32, 32), embeddings=True).state_dict()
    assert state["weight_format"].tolist() == [2, 4, 32, 32, 0]


def test_a_write_to_tied_weights_reaches_both():
    model, batch = models.llama()
    stock = widened(imbrex.quantize(model, **BOTH))
    for each in model, stock:
        each.lm_head.weight[3].add_(1)
        torch.manual_seed(0)
        each.resize_token_embeddings(100)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_close(model(**batch).logits, stock(**batch).logits)


USES = {
    "loss": lambda output, ids: output.loss,
    "log-probabilities": lambda output, ids: output.logits.log_softmax(-1).gather(-1, ids[..., None]).mean(),
    "a logit and the sum": lambda output, ids: (
        output.logits.gather(-1, ids[..., None]) * output.logits.logsumexp(-1, keepdim=True)
    ).mean(),
    "all logits": lambda output, ids: output.logits.square().mean(),
    "a function": lambda output, ids: Squared.apply(output.logits).mean(),
}


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x * 1
        return x * x

    @staticmethod
    def backward(ctx, dout):
        return 2 * ctx.x * dout


@pytest.mark.filterwarnings("ignore:imbrex. fuse_loss saves no memory")
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("build", [models.llama, models.bert])
def test_the_loss_is_fused_with_a_quantised_output_layer(build, use):
    def loss(model):
        return USES[use](model(**batch), batch["input_ids"])

    model, batch = build()
    expected = gradients(widened(imbrex.quantize(model, **BOTH)).double(), loss)
    with native("linear_cross_entropy") as profile:
        got = gradients(imbrex.optimize(model, fuse_loss=True), loss)
    assert not profile.native["dequantize"]
    assert (got - expected).norm() < 1e-4 * expected.norm()


def test_the_fused_loss_under_autocast():
    model, batch = models.llama()
    expected = gradients(widened(imbrex.quantize(model, **BOTH)), lambda m: m(**batch).loss)
    with native("linear_cross_entropy"):
        got = gradients(imbrex.optimize(model, fuse_loss=True), torch.autocast("cpu")(lambda m: m(**batch).loss))
    assert (got - expected).norm() < 0.03 * expected.norm()


def resident_bytes_of(path):
    """Returns how much of a mapped file this process has in memory."""
    mappings = re.findall(rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+) kB", Path("/proc/self/smaps").read_text())
    return sum(map(int, mappings)) << 10


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@only_on_linux
def test_loading_gives_back_the_pages_that_it_has_read(dtype, tmp_path, monkeypatch):
    def rounded_parameter(*args, stock=quantizer.rounded_parameter):
        resident.append(resident_bytes_of(file))
        return stock(*args)

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6, "num_local_experts": 4}
    with torch.device("meta"):
        model = models.mixtral(**sizes)[0].bfloat16()
    model.to_empty(device="cpu")
    for weight in model.parameters():
        nn.init.ones_(weight)
    model.save_pretrained(tmp_path)
    file, resident = tmp_path / "model.safetensors", []
    monkeypatch.setattr(checkpoint, "BYTES_PER_MAPPING", 1 << 20)
    monkeypatch.setattr(quantizer, "rounded_parameter", rounded_parameter)
    type(model).from_pretrained(tmp_path, dtype=dtype, quantization_config=imbrex.QuantizationConfig())
    assert 0 < max(resident) < file.stat().st_size / 2


@pytest.mark.parametrize("is_memory_short", [False, True])
@pytest.mark.parametrize("build", [models.llama, models.mixtral])
@only_on_linux
def test_a_merge_keeps_the_checkpoints_type(build, is_memory_short, tmp_path, monkeypatch):
    monkeypatch.setattr(spilling, "SMALLEST_BYTES", 1)
    monkeypatch.setattr(
        spilling, "native", SimpleNamespace(free_memory_bytes=lambda: 1 if is_memory_short else 1 << 40)
    )
    monkeypatch.setattr(spilling, "cache_folder", lambda: tmp_path / "cache")
    build()[0].bfloat16().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=imbrex.QuantizationConfig(**BOTH)
    )
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    expected = widened(model).merge_and_unload().state_dict()
    merged = copy.deepcopy(model).merge_and_unload()
    assert (str(tmp_path / "cache") in Path("/proc/self/maps").read_text()) == is_memory_short
    assert not list(tmp_path.glob("cache/*"))
    merged.save_pretrained(tmp_path / "merged")
    saved = safetensors.torch.load_file(tmp_path / "merged/model.safetensors")
    assert {entry.dtype for entry in saved.values()} == {torch.bfloat16}
    assert_close(type(merged).from_pretrained(tmp_path / "merged").state_dict(), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("saves_tables", [False, True])
def test_adapters_on_quantised_tables_load_again(saves_tables, tmp_path):
    base, batch = untied_llama()
    config = peft.LoraConfig(target_modules=["embed_tokens", "lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(imbrex.quantize(base, **BOTH)), config)
    model.save_pretrained(tmp_path, save_embedding_layers=saves_tables)
    loaded = peft.PeftModel.from_pretrained(base if saves_tables else widened(base), tmp_path)
    assert_close(loaded(**batch).logits, model(**batch).logits)


def test_dora_on_a_weight_that_peft_transposes():
    def adapted(base):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=["wte", "attn.c_proj"], fan_in_fan_out=True, use_dora=True, init_lora_weights=False
        )
        return gradients(peft.get_peft_model(base, config), lambda m: m(**batch).loss)

    model, batch = models.gpt2(tie_word_embeddings=False)
    expected = adapted(widened(imbrex.quantize(model, embeddings=True)))
    assert (adapted(model) - expected).norm() < 1e-4 * expected.norm()
    assert model.transformer.wte.base_layer.weight.has_blocks()
