"""Defines the generation and the encoding that are timed, on real models' shapes with random weights."""

import copy
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

import imbrex
from imbrex._check.comparison import with_same_parameters
from imbrex._cli.bench.jobs import LLAMA_BLOCK_WEIGHTS, LLAMA_HEAD_WEIGHTS, MINILM_SIZES, llama_135m, padded_batch
from imbrex._cli.bench.timing import Step
from imbrex._cli.bench.workloads import DTYPES, INT8_TYPES, QUANTIZED_BITS, Workload

_SHORT_PROMPT = 8
_LANGUAGE_TYPES = "fp32", "bf16", "int8", "4-bit"
_WARM_UP_STEPS = 3  # They trace the blocks, and make the weights resident.


def _minilm() -> Any:
    import transformers

    return transformers.BertModel(transformers.BertConfig(**MINILM_SIZES))


@lru_cache(maxsize=1)
def _shared(make: Callable[[], Any]) -> Any:
    return make().eval()


def _model(make: Callable[[], Any], implementation: str, kind: str) -> Any:
    """Returns a copy of a job's model. It shares the weights, unless it needs them in another format."""
    if kind in QUANTIZED_BITS:
        model = imbrex.quantize(copy.deepcopy(_shared(make)), bits=QUANTIZED_BITS[kind])
    elif DTYPES[kind] != torch.float32:
        model = copy.deepcopy(_shared(make)).to(DTYPES[kind])
    else:
        model = with_same_parameters(_shared(make))
    if implementation == "stock":
        return model
    # Without `compile`, it comes to the same after its first calls.
    return imbrex.optimize(model, compile=True, precision="int8" if kind in INT8_TYPES else None)


def _generation_step(sequences: int, prompt: int, new_tokens: int, implementation: str, kind: str) -> Step:
    model = _model(llama_135m, implementation, kind)
    batch = padded_batch([prompt] * sequences, model.config.vocab_size)
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    return partial(model.generate, **batch, **lengths, do_sample=False, use_cache=True, pad_token_id=0)


def _encoding_step(lengths: list[int], implementation: str, kind: str) -> Step:
    model = _model(_minilm, implementation, kind)
    batch = padded_batch(lengths, model.config.vocab_size)
    is_real = batch["attention_mask"][..., None]
    return torch.inference_mode()(lambda: (model(**batch).last_hidden_state * is_real).sum(1) / is_real.sum(1))


_job = partial(Workload, is_model=True, is_inference=True, warm_up_steps=_WARM_UP_STEPS)


def _decoding(sequences: int, new_tokens: int) -> Workload:
    """Returns a job that is measured against memory's ceiling, since each token reads all the weights."""
    return _job(
        name=f"decoding, batch {sequences}",
        description=f"Decoding {sequences} x {new_tokens} tokens on a 135M Llama",
        build=partial(_generation_step, sequences, _SHORT_PROMPT, new_tokens),
        flops=0,
        elements=new_tokens * (LLAMA_BLOCK_WEIGHTS + LLAMA_HEAD_WEIGHTS),
        types=_LANGUAGE_TYPES,
        output=(sequences * new_tokens, "tokens"),
    )


def _prompt(length: int) -> Workload:
    return _job(
        name=f"prompt, {length} tokens",
        description=f"A prompt of {length} tokens on a 135M Llama",
        build=partial(_generation_step, 1, length, 1),
        flops=2 * (length * LLAMA_BLOCK_WEIGHTS + LLAMA_HEAD_WEIGHTS),
        elements=0,
        types=_LANGUAGE_TYPES,
        output=(length, "tokens"),
    )


def _encoding(name: str, description: str, lengths: list[int]) -> Workload:
    width, layers, length = MINILM_SIZES["hidden_size"], MINILM_SIZES["num_hidden_layers"], max(lengths)
    return _job(
        name=f"encoding, {name}",
        description=description,
        build=partial(_encoding_step, lengths),
        flops=len(lengths) * length * layers * (24 * width**2 + 4 * length * width),
        elements=0,
        types=("fp32", "bf16", "int8"),
        output=(len(lengths), "sentences"),
    )


INFERENCE_JOBS = [
    _decoding(sequences=1, new_tokens=48),
    _decoding(sequences=8, new_tokens=32),
    _prompt(512),
    # `SentenceTransformer.encode` sorts its sentences, so those of a batch have like lengths.
    _encoding("32 sentences", "MiniLM on 32 sentences", [48 - 12 * number // 31 for number in range(32)]),
    _encoding("1 query", "MiniLM on one query of 12 tokens", [12]),
]
