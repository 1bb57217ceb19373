"""Defines the operators of a decoding step, whose speed is that at which memory delivers their weights or keys."""

import copy
import math
from functools import partial
from itertools import count, cycle

import torch
import torch.nn.functional as F
from torch import nn

import imbrex
from imbrex._cli.bench.timing import Step
from imbrex._cli.bench.workloads import DTYPES, QUANTIZED_BITS, Workload, element_bytes
from imbrex._runtime.native import native

_BYTES_BEYOND_CACHES = 1 << 28
_periods = count(1)


def _copies(size: float) -> int:
    """Returns how many operands of so many bytes the steps go through, so that none is in a cache when it is read."""
    return math.ceil(_BYTES_BEYOND_CACHES / size)


def _matmul_step(m: int, n: int, k: int, implementation: str, kind: str) -> Step:
    layer = nn.Linear(k, n, bias=False, dtype=DTYPES[kind]).requires_grad_(False)
    if kind in QUANTIZED_BITS:
        imbrex.quantize(layer, bits=QUANTIZED_BITS[kind])
    layers = [copy.deepcopy(layer) for _ in range(_copies(n * k * element_bytes(kind)))]
    linear = imbrex.functional.linear if implementation == "imbrex" else F.linear
    matmuls = cycle([each if kind in QUANTIZED_BITS else partial(linear, weight=each.weight) for each in layers])
    x, period = torch.randn(m, k).to(DTYPES[kind]), next(_periods)

    def step() -> object:
        # The steps are like the tokens of one sequence, in which a resident weight's source is checked only once.
        before = native.set_weight_period(period)
        try:
            return next(matmuls)(x)
        finally:
            native.set_weight_period(before)

    return step


def matmul(m: int, n: int, k: int) -> Workload:
    types = "fp32", "bf16", "int8", *QUANTIZED_BITS
    warm_up = 3 * _copies(n * k)  # An int8 weight becomes resident when it is used for the second time.
    build = partial(_matmul_step, m, n, k)
    return Workload(f"decoding matmul {m}x{n}x{k}", build, 0, n * k, types, is_inference=True, warm_up_steps=warm_up)


def _attention_step(heads: int, cache_shape: tuple[int, int, int, int], implementation: str, kind: str) -> Step:
    batch, _, _, head_size = cache_shape
    query = torch.randn(batch, heads, 1, head_size).to(DTYPES[kind])
    keys_and_values = torch.randn(2, *cache_shape).to(DTYPES[kind])
    caches = cycle([keys_and_values.clone().unbind() for _ in range(_copies(keys_and_values.nbytes))])
    attend = (imbrex.functional if implementation == "imbrex" else F).scaled_dot_product_attention
    return lambda: attend(query, *next(caches), enable_gqa=True)


def attention(batch: int, heads: int, key_heads: int, length: int, head_size: int) -> Workload:
    """Returns attention for one query, over a KV cache of `length` tokens."""
    cache_shape = batch, key_heads, length, head_size
    name, build = (
        f"decoding attention {batch}x{heads}x{length}x{head_size}",
        partial(_attention_step, heads, cache_shape),
    )
    return Workload(name, build, 0, 2 * math.prod(cache_shape), ("fp32", "bf16"), is_inference=True)


DECODING_OPERATORS = [
    matmul(1, 8192, 2048),
    matmul(8, 8192, 2048),
    attention(batch=1, heads=32, key_heads=8, length=4096, head_size=128),
    attention(batch=8, heads=9, key_heads=3, length=2048, head_size=64),
]
