"""What `imbrex.jit` costs: a cold compile, a load from the cache, and a call."""

import os
import tempfile
import time
import timeit
from pathlib import Path

import imbrex
import torch

SOURCE = Path(__file__).parents[1] / "examples/tutorials/layer_norm.h"


def seconds_to_first_result(*inputs: torch.Tensor) -> float:
    start = time.perf_counter()
    imbrex.jit(SOURCE, "LayerNorm")(*inputs)
    return time.perf_counter() - start


with tempfile.TemporaryDirectory() as cache:
    os.environ["XDG_CACHE_HOME"] = cache
    row = torch.randn(16)
    print(f"cold compile: {seconds_to_first_result(row, row, row):.2f} s")
    print(f"cached load: {seconds_to_first_result(row, row, row) * 1e3:.1f} ms")
    softmax, layer_norm = imbrex.jit(SOURCE.with_name("softmax.h")), imbrex.jit(SOURCE, "LayerNorm")
    calls = {"one output": lambda: softmax(row), "three outputs": lambda: layer_norm(row, row, row)}
    for name, call in calls.items():
        seconds = min(timeit.repeat(call, number=2000, repeat=9)) / 2000
        print(f"a whole call on 16 elements, with {name}: {seconds * 1e6:.1f} µs")
