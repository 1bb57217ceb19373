"""Whole models on the mix that users get: imbrex takes the large calls, and stock the small ones."""

from contextlib import contextmanager

import imbrex
import peft
import pytest
import torch
import transformers
from reference import ATTENTION, assert_model

SIZES = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 768}
WORDS = 1000
pytestmark = pytest.mark.usefixtures("default_routing")


def padded_text():
    ids, real = torch.randint(WORDS, (4, 100)), torch.arange(100) < torch.tensor([[100], [100], [71], [30]])
    return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.masked_fill(~real, -100)}


def vit():
    config = transformers.ViTConfig(**SIZES, image_size=64, patch_size=8, num_labels=10)
    batch = {"pixel_values": torch.randn(16, 3, 64, 64), "labels": torch.randint(10, (16,))}
    return transformers.ViTForImageClassification(config), batch


def bert():
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, **rates, vocab_size=WORDS)), padded_text()


def gpt2():
    rates = {f"{place}_pdrop": 0.0 for place in ("resid", "embd", "attn")}
    tokens = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(n_embd=256, n_layer=2, n_head=4, use_cache=False, **rates, **tokens)
    return transformers.GPT2LMHeadModel(config), padded_text()


def llama():
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=2, vocab_size=WORDS, use_cache=False)
    return transformers.LlamaForCausalLM(config), padded_text()


def lora():
    model, batch = llama()
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)), batch


def checkpointed_lora():
    model, batch = lora()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train(), batch


def with_fused_loss(model):
    return imbrex.optimize(model, fuse_loss=True)


def with_fused_blocks(model):
    return imbrex.optimize(model, compile=True)


def compiled(model):
    torch.compiler.reset()
    model.compile(backend="imbrex")
    return model


@contextmanager
def mostly_native(*operators):
    with imbrex.profile() as profile:
        yield profile
    assert [name for name in operators if not profile.native[name]] == [], profile


@pytest.mark.parametrize(
    ("build", "prepare"),
    [
        *((build, imbrex.optimize) for build in (vit, bert, gpt2, llama, lora, checkpointed_lora)),
        *((build, with_fused_loss) for build in (gpt2, lora)),
        *((build, with_fused_blocks) for build in (bert, llama, checkpointed_lora)),
        (vit, compiled),
    ],
)
def test_each_parameter_has_stocks_gradient(build, prepare):
    operators = ["linear", ATTENTION, *["linear_cross_entropy"] * (prepare is with_fused_loss)]
    assert_model(*build(), *operators, prepare=prepare, ran=mostly_native)
