"""Four figures in bf16 against stock PyTorch, as a JSON report. It needs only PyTorch."""

import argparse
import copy
import json
import os
from contextlib import suppress
from functools import partial

import imbrex
import torch
import torch.nn.functional as F
from imbrex._cli.bench.timing import Effort, ratio, take_turns
from imbrex._compile.fused import linear_activate
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def speed(ours, *rivals):
    """Against the fastest of those rivals that can run."""
    steps = {"ours": ours}
    ours()
    for rival in rivals:
        with suppress(RuntimeError):
            rival()
            steps[repr(rival)] = rival
    times = take_turns(steps, Effort(rounds=7, turn_seconds=0.05, most_seconds=10))
    return round(min(ratio(theirs, times["ours"]) for name, theirs in times.items() if name != "ours"), 3)


def figures(new, shrink):
    a, b = new(2, 8192 // shrink, 8192 // shrink)
    yield "GEMM at 8192 cubed", speed(lambda: imbrex.functional.linear(a, b), lambda: F.linear(a, b))

    layer = new(12608 // shrink, 768), new(3072 // shrink, 768), new(3072 // shrink)
    yield "linear and GELU", speed(lambda: linear_activate(*layer, "gelu"), lambda: F.gelu(F.linear(*layer)))

    def attend(function):
        torch.autograd.grad(function(*heads), heads, heads[0])

    def on_back_end(back_end):
        with sdpa_kernel(back_end):
            attend(F.scaled_dot_product_attention)

    heads = [new(2, 16, 4096 // shrink, 128).requires_grad_() for _ in range(3)]
    back_ends = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    rivals = [partial(on_back_end, back_end) for back_end in back_ends]
    yield "attention", speed(partial(attend, imbrex.functional.scaled_dot_product_attention), *rivals)

    def step_of(model, adamw):
        def step():
            model(patches).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        optimizer = adamw(model.parameters())
        return step

    patches, options = new(max(1, 128 // shrink), 197 // shrink, 768), {"batch_first": True, "norm_first": True}
    blocks = [nn.TransformerEncoderLayer(768, 12, 3072, 0, "gelu", **options) for _ in range(max(1, 12 // shrink))]
    stock = nn.Sequential(*blocks).to(patches)
    ours = imbrex.optimize(copy.deepcopy(stock))
    yield "a step of ViT-B's blocks", speed(step_of(ours, imbrex.optim.AdamW), step_of(stock, torch.optim.AdamW))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes, to test this program")
    args = parser.parse_args()
    os.environ["IMBREX_FORCE"] = "1"
    new = partial(torch.randn, device=args.device, dtype=torch.bfloat16)
    print(json.dumps(dict(figures(new, args.shrink)), indent=2))


if __name__ == "__main__":
    main()
