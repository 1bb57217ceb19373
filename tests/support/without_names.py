"""Trains a step with each private PyTorch name hidden from imbrex in turn, and prints what happened as JSON.

The arguments are the names. With none, it takes each name that imbrex asks for.

A name is hidden from imbrex's look-up and not deleted, since a PyTorch that has renamed it still works itself. Each
case runs in a fork of this process, which saves the seconds that importing PyTorch takes.
"""

import copy
import gc
import json
import os
import pkgutil
import sys
import traceback
import warnings

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

resolve_name = pkgutil.resolve_name


def train(model, optimizers):
    x = torch.linspace(-1, 1, 64).view(4, 16)
    loss = (checkpoint(model, x, use_reentrant=False) - x).square().mean()
    loss.backward()
    gradients = [parameter.grad.clone() for parameter in model.parameters()]
    optimizers.AdamW(model.parameters(), eps=1e-3).step()
    result = loss, gradients, copy.deepcopy(model.state_dict())
    optimizers.Muon([model[0][0].weight]).step()
    return result


def without(hidden, *, compile):
    """Returns the names that imbrex asked for, its warnings, and whether its kernels ran."""
    asked = []

    def resolve(name):
        asked.append(name)
        if name == hidden:
            raise AttributeError(name)
        return resolve_name(name)

    pkgutil.resolve_name = resolve
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import imbrex

        with imbrex.profile() as profile:
            torch.testing.assert_close(train(imbrex.optimize(MODEL, compile=compile), imbrex.optim), EXPECTED)
    told = " ".join(str(warning.message) for warning in caught)
    return {"asked": asked, "warnings": told, "target": imbrex.target(), "kernels": sum(profile.native.values())}


def in_a_fork(hidden, *, compile):
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            outcome = without(hidden, compile=compile)
        except Exception:
            outcome = {"error": traceback.format_exc()}
        with os.fdopen(writing, "w") as pipe:
            json.dump(outcome, pipe)
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        answer = pipe.read()
    status = os.waitpid(child, 0)[1]
    return json.loads(answer) if status == 0 else {"error": f"it ended with status {status}"}


if __name__ == "__main__":
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    torch.manual_seed(0)
    MODEL = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16)) for _ in range(2)))
    EXPECTED = train(copy.deepcopy(MODEL), torch.optim)
    gc.freeze()
    names = sys.argv[1:] or dict.fromkeys(in_a_fork("", compile=True)["asked"])
    json.dump({name: in_a_fork(name, compile="_dynamo" in name) for name in names}, sys.stdout)
    gc.unfreeze()
