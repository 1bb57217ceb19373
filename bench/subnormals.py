"""How much longer each operator takes, forward and backward, when its input is subnormal."""

from functools import partial

import torch
from imbrex import functional
from imbrex._cli.bench.timing import Effort, ratio, take_turns

ORDINARY = torch.randn(512, 512)
OPERATORS = {
    "add": lambda x: functional.add(x, x),
    "mul": lambda x: functional.mul(x, ORDINARY),
    "gelu": functional.gelu,
    "silu": functional.silu,
    "softmax": lambda x: functional.softmax(x, -1),
    "layer_norm": lambda x: functional.layer_norm(x, [512]),
    "linear": lambda x: functional.linear(x, ORDINARY),
    "attention": lambda x: functional.scaled_dot_product_attention(*[x.view(8, 512, 64)] * 3),
}


def both_ways(name: str, x: torch.Tensor) -> object:
    y = OPERATORS[name](x)
    return torch.autograd.grad(y, x, x.detach().view_as(y))


for name in OPERATORS:
    steps = {str(scale): partial(both_ways, name, (ORDINARY * scale).requires_grad_()) for scale in (1e-40, 1)}
    print(f"{name:10} {ratio(*take_turns(steps, Effort(9, 0.02, 5)).values()):.2f} times as long")
