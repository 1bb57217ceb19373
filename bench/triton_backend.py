"""Times the Triton back end: a softmax, matmuls, attention, compilation, or a small Llama that Liger has patched."""

import argparse
import copy
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import imbrex
import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def softmax(x, y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    row = tl.load(x + places, columns < width, -float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(y + places, weights / tl.sum(weights), columns < width)


@triton.jit
def matmul(a, b, c, m, n, k, a_strides, b_strides, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    steps = tl.arange(0, STEP)
    a += rows % m * a_strides[0] + steps[None, :] * a_strides[1]
    b += steps[:, None] * b_strides[0] + columns % n * b_strides[1]
    total = tl.zeros((ROWS, COLUMNS), tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32)
    for done in range(0, k, STEP):
        left, right = tl.load(a, steps[None, :] < k - done, 0), tl.load(b, steps[:, None] < k - done, 0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
        a += STEP * a_strides[1]
        b += STEP * b_strides[0]
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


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
    launch = median(seconds(lambda: softmax[(1,)](x, y, 16, BLOCK=16)) for _ in range(10001))
    print(f"A launch takes {launch * 1e6:.1f} us\nOn 32,768 rows of 1,024, into memory that is already there:")
    ours = partial(softmax[(len(x),)], x, y, 1024, BLOCK=1024)
    race({"imbrex.functional.softmax": partial(imbrex.functional.softmax, x, -1), "Triton on imbrex": ours}, 61)


def matmuls() -> None:
    def tiled(a: torch.Tensor, b: torch.Tensor, blocks: tuple[int, int, int]) -> torch.Tensor:
        (m, k), n = a.shape, b.shape[1]
        c = a.new_empty(m, n, dtype=torch.int32 if a.dtype == torch.int8 else a.dtype)
        matmul[triton.cdiv(m, blocks[0]), triton.cdiv(n, blocks[1])](a, b, c, m, n, k, a.stride(), b.stride(), *blocks)
        return c

    for dtype, stock in (torch.float32, torch.mm), (torch.bfloat16, torch.mm), (torch.int8, torch._int_mm):
        a, b = torch.randint(-100, 100, (2, 2048, 2048)).to(dtype)
        print(f"2048 x 2048 x 2048 in {dtype}:")
        ours = {f"Triton, blocks of {each}": partial(tiled, a, b, each) for each in ((128, 128, 64), (128, 256, 128))}
        race({f"torch.{stock.__name__}": partial(stock, a, b), **ours}, 21)


def attention() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "examples/tutorials"))
    from triton_attention import Attention

    for dtype, is_causal in itertools.product((torch.float16, torch.bfloat16, torch.float32), (True, False)):
        *inputs, dy = (torch.randn(1, 8, 1024, 64, dtype=dtype, requires_grad=True) for _ in range(4))
        forwards = {
            "scaled_dot_product_attention": partial(F.scaled_dot_product_attention, *inputs, is_causal=is_causal),
            "Triton": partial(Attention.apply, *inputs, is_causal),
        }
        print(f"8 heads of 64 on 1,024 tokens in {dtype}{', causal' * is_causal}, forward and then backward:")
        race(forwards, 11)
        race({name: partial(torch.autograd.grad, run(), inputs, dy, True) for name, run in forwards.items()}, 11)


def one_compilation() -> None:
    x, y = torch.randn(2, 1024)
    softmax[(1,)](x, y, 16, BLOCK=16)  # The first also pays for imports.
    print(median(seconds(partial(softmax[(1,)], x, y, size, BLOCK=size)) for size in (128, 256, 512, 1024)))


def compilation() -> None:
    """The target is fixed for a process, so each has one of its own."""
    for target in [imbrex.target(), "checked"] * 2:
        command = [sys.executable, __file__, one_compilation.__name__]
        printed = subprocess.check_output(command, env=os.environ | {"IMBREX_TARGET": target})
        print(f"A softmax compiles for {target} in {float(printed):.2f} s")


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
    jobs = {job.__name__: job for job in (kernels, matmuls, attention, compilation, one_compilation, liger)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TRITON_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = empty
        imbrex.triton.enable()
        jobs[parser.parse_args().job]()
