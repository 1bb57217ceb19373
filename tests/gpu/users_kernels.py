"""`imbrex.jit`, which compiles at run time: a kernel of each kind from the tutorials."""

from functools import partial
from pathlib import Path

import imbrex
import torch
import torch.nn.functional as F
from imbrex._runtime.gpu.self_test import architecture

TUTORIALS = Path(__file__).resolve().parents[2] / "examples/tutorials"


def windowed_alibi(query, key, value):
    positions = torch.arange(query.shape[-2], device=query.device)
    distance, slopes = positions[:, None] - positions, 2.0 ** (-4.0 * positions[1:3, None, None])
    bias = (-distance * slopes).masked_fill((distance < 0) | (distance >= 40), -torch.inf)
    return F.scaled_dot_product_attention(query, key, value, bias.double())


def agrees(tutorial, formula, shape, dtype, device, **options):
    inputs = torch.randn(shape, device=device, dtype=dtype)
    return str(imbrex.jit(TUTORIALS / f"{tutorial}.h").check(formula, *inputs, **options))


def cases(device):
    yield "map", partial(agrees, "vector_add", torch.add, (2, 70, 33), torch.float32, device)
    yield "rows", partial(agrees, "softmax", partial(torch.softmax, dim=-1), (1, 9, 197), torch.float32, device)
    if architecture(device) >= 80:
        options = {"is_causal": True, "heads": 2, "window": 40}
        yield (
            "attention",
            partial(agrees, "attention", windowed_alibi, (3, 1, 2, 140, 64), torch.bfloat16, device, **options),
        )
