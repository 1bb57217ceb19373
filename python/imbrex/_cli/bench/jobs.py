"""Defines the training steps that are timed: real models' shapes with random weights, on batches like real ones."""

import tempfile
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

import imbrex
from imbrex._check.comparison import with_same_parameters
from imbrex._cli.activation_checkpointing import enable_checkpointing
from imbrex._cli.bench.timing import Step
from imbrex._cli.bench.workloads import BACKENDS, Workload, under_autocast
from imbrex._graph.structure import repeated_blocks

Batch = dict[str, Tensor]
Make = Callable[[], tuple[Any, Batch]]
ALL_OPTIONS = "imbrex-all"
MINILM_SIZES: dict[str, Any] = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
LLAMA_BLOCK_WEIGHTS, LLAMA_HEAD_WEIGHTS = 30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536), 576 * 49152


def padded_batch(lengths: list[int], words: int) -> Batch:
    is_real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(words, is_real.shape), "attention_mask": is_real.long()}


def _vit(layers: int) -> tuple[Any, Batch]:
    import transformers

    sizes: dict[str, Any] = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_hidden_layers=layers, **sizes))
    return model, {"pixel_values": torch.randn(16, 3, 224, 224), "labels": torch.randint(2, (16,))}


def _encoder(lengths: list[int], **sizes: Any) -> tuple[Any, Batch]:
    import transformers

    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    return model, padded_batch(lengths, model.config.vocab_size) | {"labels": torch.randint(2, (len(lengths),))}


def _gpt2() -> tuple[Any, Batch]:
    import transformers

    settings: dict[str, Any] = {"n_layer": 6, "use_cache": False}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings))
    ids = torch.randint(model.config.vocab_size, (1, 512))
    return model, {"input_ids": ids, "labels": ids}


def llama_135m() -> Any:
    import transformers

    settings: dict[str, Any] = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    settings |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**settings, tie_word_embeddings=True, use_cache=False)
    )


def _llama(weights: str = "") -> tuple[Any, Batch]:
    """Makes a Llama with LoRA. `weights` names the library that stores its weights in 4 bits, if any."""
    import peft
    import transformers

    base = llama_135m()
    if weights == "imbrex":
        imbrex.quantize(base, bits=4)
    elif weights:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
            base.save_pretrained(folder)
            nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")  # type: ignore[no-untyped-call]
            base = type(base).from_pretrained(folder, quantization_config=nf4, device_map="cpu")
    enable_checkpointing(base)
    batch = padded_batch([160, 60, 112, 82], base.config.vocab_size)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")), batch


@lru_cache(maxsize=1)
def _shared(make: Make) -> tuple[Any, Batch, dict[bool, torch.optim.Optimizer]]:
    """Makes a job's model and optimisers once. All implementations share them, or there would be six copies."""
    model, batch = make()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model, batch, {False: torch.optim.AdamW(trained, 1e-5, fused=True), True: imbrex.optim.AdamW(trained, 1e-5)}


def _training_step(make: Make, make_rival: Make, implementation: str, _: str) -> Step:
    is_ours = implementation.startswith("imbrex")
    original, batch, optimizers = _shared(make if is_ours else make_rival)
    model = with_same_parameters(original).train()
    if implementation == ALL_OPTIONS:
        has_head = model.get_output_embeddings() is not None
        imbrex.optimize(model, compile=True, skip_padding="attention_mask" in batch, fuse_loss=has_head)
    elif is_ours:
        imbrex.optimize(model, compile=True)  # With no option, it comes to this after its first steps.
    elif implementation in BACKENDS:
        for block in repeated_blocks(model):  # Compiling the whole model would take many minutes.
            block.compile(backend=BACKENDS[implementation])
    forward = under_autocast(model.__call__) if implementation.endswith("autocast") else model

    def step() -> None:
        forward(**batch).loss.backward()
        optimizers[is_ours].step()
        optimizers[is_ours].zero_grad()

    return step


def _job(name: str, description: str, flops: float, make: Make, make_rival: Make | None = None) -> Workload:
    rivals = ("bitsandbytes",) if make_rival else ("stock", "stock-compile")
    build, is_quick = partial(_training_step, make, make_rival or make), name == "vit-tiny, 2 layers"
    return Workload(
        name, build, flops, 0, ("fp32", "int8"), is_quick, rivals=rivals, description=description, is_model=True
    )


def _block_flops(width: int, length: int) -> int:
    """Counts a block's FLOPs for one token, forward and backward."""
    return 3 * (24 * width**2 + 4 * length * width)


_SENTENCES = [64, *(7 + 5 * number % 26 for number in range(31))]
_PARAGRAPHS = [128, 90, 72, 56, 45, 33, 25, 12]
_MINILM = partial(_encoder, _SENTENCES, **MINILM_SIZES)
_LORA_FLOPS = 640 * (6 * LLAMA_BLOCK_WEIGHTS + 4 * LLAMA_HEAD_WEIGHTS)

JOBS = [
    _job("minilm, padded", "MiniLM on 32 short sentences", 2048 * 6 * _block_flops(384, 64), _MINILM),
    _job(
        "bert, padded", "BERT-base on 8 paragraphs", 1024 * 12 * _block_flops(768, 128), partial(_encoder, _PARAGRAPHS)
    ),
    _job("llama-lora, padded", "LoRA on a 135M Llama, checkpointed, on 4 chats", _LORA_FLOPS, _llama),
    _job(
        "llama-lora, 4 bits",
        "The same LoRA on 4-bit weights",
        _LORA_FLOPS,
        partial(_llama, "imbrex"),
        partial(_llama, "bitsandbytes"),
    ),
    _job("gpt2, 6 layers", "DistilGPT2 on 512 tokens", 512 * (6 * _block_flops(768, 256) + 6 * 768 * 50257), _gpt2),
    _job("vit-tiny, 12 layers", "ViT-tiny on 16 images", 3152 * 12 * _block_flops(192, 197), partial(_vit, 12)),
    _job("vit-tiny, 2 layers", "", 3152 * 2 * _block_flops(192, 197), partial(_vit, 2)),
]
