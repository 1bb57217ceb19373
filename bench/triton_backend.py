"""The Triton back end: its costs and a softmax beside imbrex's own, or a small Llama patched by Liger beside stock."""

import argparse
import copy
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import imbrex
import torch
import triton
import triton.language as tl


@triton.jit
def softmax(x, y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    row = tl.load(x + places, columns < width, -float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(y + places, weights / tl.sum(weights), columns < width)


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def race(contestants: dict[str, Callable[[], object]], count: int) -> None:
    """Each beside the first."""
    rounds = [[seconds(run) for run in contestants.values()] for _ in range(count + 1)][1:]
    for number, name in enumerate(contestants):
        own, speed = median(each[number] for each in rounds), median(each[0] / each[number] for each in rounds)
        print(f"  {name:44} {own * 1e3:8.1f} ms {speed:5.2f}x")


def kernels() -> None:
    x, y = torch.randn(32768, 1024), torch.zeros(32768, 1024)
    print(f"A softmax compiles in {seconds(lambda: softmax[(1,)](x, y, 1024, BLOCK=1024)):.2f} s")
    launch = median(seconds(lambda: softmax[(1,)](x, y, 16, BLOCK=16)) for _ in range(10001))
    print(f"A launch takes {launch * 1e6:.1f} us\nOn 32,768 rows of 1,024, into memory that is already there:")
    ours = partial(softmax[(len(x),)], x, y, 1024, BLOCK=1024)
    race({"imbrex.functional.softmax": partial(imbrex.functional.softmax, x, -1), "Triton on imbrex": ours}, 61)


def liger() -> None:
    from liger_kernel.transformers import _apply_liger_kernel_to_instance as patch
    from transformers.models.llama import modeling_llama as llama

    def trainer(model: Any, ids: torch.Tensor) -> Callable[[], None]:
        optimizer, names = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), dict(vars(llama))

        def step() -> None:
            vars(llama).update(names)  # Liger patches the module too
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()

        return step

    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 4}
    unpatched = dict(vars(llama))
    for vocabulary in 2048, 16384:
        vars(llama).update(unpatched)
        config = llama.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=4, use_cache=False, **sizes)
        stock, ids = llama.LlamaForCausalLM(config), torch.randint(vocabulary, (8, 256))
        steps = {"stock": trainer(stock, ids)}
        for name, options in {"Liger": {}, "Liger, loss not fused": {"fused_linear_cross_entropy": False}}.items():
            patch(model := copy.deepcopy(stock), **options)
            steps[name] = trainer(model, ids)
        patch(model := copy.deepcopy(stock))
        steps["Liger and imbrex.optimize"] = trainer(imbrex.optimize(model), ids)
        print(f"A step on 8 x 256 tokens, with a vocabulary of {vocabulary}:")
        race(steps, 5)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (kernels, liger)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TRITON_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = empty
        imbrex.triton.enable()
        jobs[parser.parse_args().job]()
