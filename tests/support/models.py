"""Small models with random weights, each with a batch. Dropout is off unless it is asked for."""

import copy

import imbrex
import timm
import tokenizers
import torch
import transformers
from torch import nn

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 56}
WORDS = 83


class Formula(nn.Module):
    """`function(*parts, *args)`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *args):
        return self.function(*self.parts, *args)


def mlp():
    return nn.Sequential(nn.Linear(12, 20), nn.GELU(), nn.LayerNorm(20), nn.Linear(20, 5))


def vit():
    config = transformers.ViTConfig(
        **SIZES, image_size=24, patch_size=6, num_labels=7, problem_type="single_label_classification"
    )
    batch = {"pixel_values": torch.randn(4, 3, 24, 24), "labels": torch.randint(7, (4,))}
    return transformers.ViTForImageClassification(config), batch


def timm_vit():
    model = timm.models.VisionTransformer(24, 6, num_classes=7, embed_dim=32, depth=2, num_heads=4)
    return model, {"x": torch.randn(4, 3, 24, 24)}


def padded_text(length=17):
    ids, real = torch.randint(WORDS, (3, length)), torch.arange(length) < torch.tensor([[length], [9], [3]])
    return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.masked_fill(~real, -100)}


def bert(dropout=0.0, **options):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = transformers.BertConfig(**SIZES, **rates, **options, vocab_size=WORDS)
    return transformers.BertForMaskedLM(config), padded_text()


def gpt2(**options):
    rates = {f"{place}_pdrop": 0.0 for place in ("resid", "embd", "attn")}
    tokens = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, use_cache=False, **rates, **tokens, **options)
    return transformers.GPT2LMHeadModel(config), padded_text()


def llama(**options):
    settings = SIZES | {"num_key_value_heads": 2, "vocab_size": WORDS, "tie_word_embeddings": True, "use_cache": False}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | options)), padded_text()


def mixtral(**options):
    settings = SIZES | {"num_key_value_heads": 2, "vocab_size": WORDS, "use_cache": False}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**settings | options)), padded_text()


def gpt_oss(**options):
    """Its experts have biases, and their weights are [inputs, outputs]."""
    sizes = {"intermediate_size": 64, "head_dim": 8, "num_key_value_heads": 2, "num_local_experts": 6}
    config = transformers.GptOssConfig(**SIZES | sizes | options, vocab_size=WORDS, use_cache=False)
    model = transformers.GptOssForCausalLM(config)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            nn.init.normal_(parameter, std=0.02)
    return model, padded_text()


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 56, "num_layers": 2, "num_heads": 4, "vocab_size": WORDS}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0, use_cache=False)
    return transformers.T5ForConditionalGeneration(config), padded_text()


def save_with_tokenizer(model, folder):
    """Saves the model with one token for each byte. The alphabet is sorted, since each call gives another order."""
    alphabet = ["<pad>", "<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({word: number for number, word in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    special = {"pad_token": "<pad>", "eos_token": "<end>", "model_max_length": 512, "chat_template": template}
    for part in model, transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special):
        part.save_pretrained(folder)


def widened(model):
    """Returns a copy of a quantised model with ordinary layers, which have the rounded weights."""
    model = copy.deepcopy(model)
    for module in model.modules():
        getattr(module, "widen", lambda: None)()
    return model


def inside_a_function(body, *args, fuse_loss=False):
    """Runs `body` as the forward pass of another library's autograd.Function, in an optimised model."""

    class Passing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            return body(*args)

    return optimized_function(Passing, fuse_loss)(*args)


def optimized_function(function, fuse_loss):
    """Returns an optimised model that applies an autograd.Function. Its idle output layer is for `fuse_loss`."""
    model = Formula(lambda head, *args: function.apply(*args), nn.Linear(1, 1))
    return imbrex.optimize(model, fuse_loss=fuse_loss and model.parts[0])
