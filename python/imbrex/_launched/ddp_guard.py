"""Stops a rank of `imbrex run --processes` that trains by itself, since every rank would then do the same work."""

import os
import sys
from functools import wraps
from typing import Any, NoReturn

import torch
from imbrex_run import gate, program
from torch import distributed, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from imbrex import _torch_compat as compat


def _stop(reason: str) -> NoReturn:
    """Ends the rank. `SystemExit` would end only a thread, and the program could catch it."""
    gate.refuse(reason)
    sys.stdout.flush()
    os._exit(program.BAD_USAGE)


class _Guard:
    """Looks at the first backward pass and at the first step of an optimiser, and at nothing after those."""

    def __init__(self) -> None:
        self._has_group = False
        self._collectives_before: int | None = None
        self._stock_backward = torch.autograd.backward
        self._is_done = False

    def install(self) -> None:
        register_optimizer_step_post_hook(self._on_step)
        nn.modules.module.register_module_module_registration_hook(self._on_submodule)
        stock_start = distributed.init_process_group

        @wraps(stock_start)
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            self._has_group = True
            gate.let_others_start()
            return stock_start(*args, **kwargs)

        @wraps(self._stock_backward)
        def backward(*args: Any, **kwargs: Any) -> Any:
            self._on_backward()
            return self._stock_backward(*args, **kwargs)

        distributed.init_process_group = init_process_group
        torch.autograd.backward = self._backward = backward

    def _restore_backward(self) -> None:
        if torch.autograd.backward is self._backward:
            torch.autograd.backward = self._stock_backward

    def _require_group(self) -> None:
        if not (self._has_group or distributed.is_initialized()):
            _stop("it began to train without starting a process group")

    def _on_backward(self) -> None:
        if self._collectives_before is None and not self._is_done:
            self._restore_backward()
            self._require_group()
            self._collectives_before = compat.collective_count()

    def _on_submodule(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, nn.parallel.DistributedDataParallel):
            self._is_done = True
            self._restore_backward()

    def _on_step(self, *_: Any) -> None:
        """FSDP, and a program that averages its gradients by hand, have no DDP module but do communicate."""
        if self._is_done:
            return
        self._require_group()
        if self._collectives_before is not None:
            self._is_done = True
            if distributed.is_initialized() and compat.collective_count() == self._collectives_before:
                _stop("its ranks shared no gradients in the first step")


def install() -> None:
    _Guard().install()
