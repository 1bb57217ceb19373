"""How much longer each operator takes, forward and backward, when it meets subnormal numbers."""

from collections.abc import Callable
from functools import partial

import imbrex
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


def attention(spread: float) -> Callable[[], object]:
    """Ordinary inputs. Scores that are widely spread give tiny probabilities."""
    query, key, value = (x.requires_grad_() for x in torch.randn(3, 8, 512, 64))
    upstream = torch.randn(8, 512, 64) * 1e-5
    attend = partial(functional.scaled_dot_product_attention, query, key, value, scale=spread / 8)
    return lambda: torch.autograd.grad(attend(), (query, key, value), upstream)


def adamw(moments: float) -> Callable[[], object]:
    """Steps without a gradient, as for the rows of an embedding that no token names."""
    parameter = ORDINARY.clone().requires_grad_()
    parameter.grad = torch.zeros_like(parameter)
    optimizer = imbrex.optim.AdamW([parameter], betas=(0.999, 0.999))
    optimizer.step()
    for name in "exp_avg", "exp_avg_sq":
        optimizer.state[parameter][name].fill_(moments)
    return optimizer.step


def report(name: str, tiny: Callable[[], object], ordinary: Callable[[], object]) -> None:
    times = take_turns({"tiny": tiny, "ordinary": ordinary}, Effort(9, 0.02, 5))
    print(f"{name:28} {ratio(*times.values()):.2f} times as long")


report("attention, peaked softmax", attention(30), attention(1))
report("adamw, decayed moments", adamw(1e-44), adamw(1))
for name in OPERATORS:
    steps = (partial(both_ways, name, (ORDINARY * scale).requires_grad_()) for scale in (1e-40, 1))
    report(f"{name}, subnormal input", *steps)
