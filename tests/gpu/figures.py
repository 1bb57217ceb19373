"""Timings in 16 bits beside stock's best, host time included. Each has checked that imbrex's kernels take it."""

import copy
from contextlib import suppress
from functools import partial
from statistics import median

import imbrex
import torch
import torch.nn.functional as F
from imbrex._cli.bench import workloads
from imbrex._cli.bench.timing import Effort, ratio, take_turns
from imbrex._graph.rules.replacements import linear_activate
from imbrex._runtime.gpu.self_test import architecture
from operators import no_fallbacks
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

EFFORT = Effort(rounds=7, turn_seconds=0.03, most_seconds=4)
BACK_ENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def race(ours, rivals, amount, unit="TFLOP/s"):
    """`amount` is of operations or bytes. A rival that cannot run is left out."""
    with no_fallbacks():
        ours()
    steps = {"imbrex": ours}
    for name, rival in rivals.items():
        with suppress(RuntimeError):
            rival()
            steps[name] = rival
    times = take_turns(steps, EFFORT)
    rates = {f"{name}, {unit}": float(f"{amount / median(seconds) / 1e12:.3g}") for name, seconds in times.items()}
    speeds = [ratio(theirs, times["imbrex"]) for name, theirs in times.items() if name != "imbrex"]
    return rates | {"speed against the best": float(f"{min(speeds):.3g}")}


def product(new, m, n, k, transposes=False):
    a, b = (new(k, m).t(), new(k, n)) if transposes else (new(m, k), new(n, k).t())
    return race(lambda: imbrex.functional.matmul(a, b), {"cuBLAS": lambda: a @ b}, 2 * m * n * k)


def layer(new, m, n, k, has_gelu):
    operands = new(m, k), new(n, k), new(n)
    ours = partial(linear_activate, *operands, "gelu") if has_gelu else partial(imbrex.functional.linear, *operands)
    stock = (lambda: F.gelu(F.linear(*operands))) if has_gelu else partial(F.linear, *operands)
    return race(ours, {"cuBLAS": stock}, 2 * m * n * k)


def attention(new, length, size, is_causal, both_ways):
    heads = [new(4, 2048 // size, length, size).requires_grad_(both_ways) for _ in range(3)]

    def attend(function):
        out = function(*heads, is_causal=is_causal)
        return torch.autograd.grad(out, heads, heads[0]) if both_ways else out

    def on_back_end(back_end):
        with sdpa_kernel(back_end):
            attend(F.scaled_dot_product_attention)

    rivals = {name: partial(on_back_end, back_end) for name, back_end in BACK_ENDS.items()}
    flops = (14 if both_ways else 4) * heads[0].numel() * length / (1 + is_causal)
    return race(partial(attend, imbrex.functional.scaled_dot_product_attention), rivals, flops)


def loss(new, rows, classes):
    logits = new(rows, classes).requires_grad_()
    targets = torch.randint(classes, (rows,), device=logits.device)

    def step(function):
        return lambda: torch.autograd.grad(function(logits, targets), logits)

    return race(step(imbrex.functional.cross_entropy), {"stock": step(F.cross_entropy)}, 3 * logits.nbytes, "TB/s")


def adamw(device, layers, width):
    workload = workloads.adamw(layers, width)
    with device:
        ours, stock = (workload.build(name, "fp32") for name in ("imbrex", "stock"))
    return race(ours, {"fused AdamW": stock}, 4 * workload.elements, "TB/s")


def vit_step(new, layers, images, tokens):
    def step_of(model, optimizer):
        def step():
            model(patches).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    patches, options = new(images, tokens, 768), {"batch_first": True, "norm_first": True}
    blocks = [nn.TransformerEncoderLayer(768, 12, 3072, 0, "gelu", **options) for _ in range(layers)]
    stock = nn.Sequential(*blocks).to(patches)
    ours = imbrex.optimize(copy.deepcopy(stock))
    rivals = {"stock": step_of(stock, torch.optim.AdamW(stock.parameters(), fused=True))}
    flops = 3 * layers * images * tokens * (24 * 768**2 + 4 * tokens * 768)
    return race(step_of(ours, imbrex.optim.AdamW(ours.parameters())), rivals, flops)


def cases(device, shrink=1):
    """`shrink` divides the sizes, to test this file on a CPU."""
    is_old = device.type == "cuda" and architecture(device) < 80
    new = partial(torch.randn, device=device, dtype=torch.float16 if is_old else torch.bfloat16)
    side, tokens, hidden = 8192 // shrink, 12608 // shrink, 3072 // shrink
    yield "GEMM at 8192 cubed", partial(product, new, side, side, side)
    for size, is_causal in [] if is_old else [(128, False), (128, True), (64, False)]:
        for both_ways in False, True:
            name = f"attention at head {size}{', causal' * is_causal}, {'both ways' if both_ways else 'forward'}"
            yield name, partial(attention, new, 4096 // shrink, size, is_causal, both_ways)
    yield "ViT-base's linear layer", partial(layer, new, tokens, hidden, 768, has_gelu=False)
    yield "the same with GELU", partial(layer, new, tokens, hidden, 768, has_gelu=True)
    yield "its weight gradient", partial(product, new, hidden, 768, tokens, transposes=True)
    yield "cross-entropy on 50,257 classes", partial(loss, new, side, 50257 // shrink)
    yield "AdamW", partial(adamw, device, max(1, 12 // shrink), 768 // shrink)
    if not is_old:
        yield (
            "a step of ViT-base's blocks",
            partial(vit_step, new, max(1, 12 // shrink), max(1, 64 // shrink), 197 // shrink),
        )
