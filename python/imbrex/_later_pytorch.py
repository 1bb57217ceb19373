"""Tries imbrex out on a PyTorch that is later than any it was tested with.

imbrex leans on how PyTorch calls modules and repeats checkpoints. A release could change that and rename nothing.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from imbrex import _torch_compat as compat
from imbrex._runtime import counters

_ROWS, _WIDTH = 512, 256  # At this size, the calls are ours.


def _why_step_is_wrong(switch_on: Callable[[nn.Module], None], is_reentrant: bool) -> str:
    layer = nn.Linear(_WIDTH, _WIDTH, device="cpu", dtype=torch.float32)
    x = torch.randn(_ROWS, _WIDTH, device="cpu", dtype=torch.float32, requires_grad=True)
    switch_on(model := nn.Sequential(layer, nn.Dropout(0.5)))
    with counters.counting(record := counters.Counters()):
        result = checkpoint(model, x, use_reentrant=is_reentrant)
        result.sum().backward()
    if not record.native and not record.fallback:
        return "no call reached imbrex"
    expected = 2 * (result != 0).double().T @ x.double()  # It holds only if the recomputation drew the same mask.
    is_right = layer.weight.grad is not None and (layer.weight.grad - expected).norm() < 1e-3 * expected.norm()
    return "" if is_right else "a checkpoint gave a wrong gradient"


@cache
def why_unsuited(switch_on: Callable[[nn.Module], None]) -> str:
    """Returns what went wrong in a small checkpointed step, or "". `switch_on` optimises a model."""
    if torch.__version__ < f"{compat.LAST_TESTED[0]}.{compat.LAST_TESTED[1] + 1}.0.dev0":
        return ""
    try:
        with (
            torch.random.fork_rng([]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            return _why_step_is_wrong(switch_on, False) or _why_step_is_wrong(switch_on, True)
    except Exception as error:
        return f"a small step raised {error!r}"
