"""Lets the steps of a generated sequence trust the weights that are kept in int8.

A matmul compares a kept weight with its source at every use. In decoding that would read four times the bytes that
int8 saves. So each source is read once in a period. A period lasts while each call adds one token to a KV cache that
the last call left, and until an optimiser steps or a parameter is replaced. Within it, a native call still compares
each weight's version, and a few of its values.
"""

import itertools
import threading
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from imbrex import _torch_compat as compat
from imbrex._eager.module_call import Call
from imbrex._eager.options import Options
from imbrex._graph.decoding.sequence import ByCache
from imbrex._graph.kv_cache import find_cache
from imbrex._runtime.native import native
from imbrex._runtime.precision import precision_of_caller
from imbrex._runtime.steps import setting


class _OfThread(threading.local):
    is_in_period = False


class _Periods:
    """Serves the whole process, so that sequences which take turns do not end each other's period."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self.number = next(self._numbers)
        self._next_lengths: ByCache[int] = ByCache()
        native.use_versions(compat.version_of)
        register_optimizer_step_post_hook(self._end)  # A fused optimiser changes no version.
        nn.modules.module.register_module_parameter_registration_hook(self._end)

    def _end(self, *_: Any) -> None:
        self.number = next(self._numbers)

    def note_call(self, kv_cache: Any, values: tuple[Any, ...]) -> None:
        layers = getattr(getattr(kv_cache, "self_attention_cache", kv_cache), "layers", ())
        length = next((int(layer.get_seq_length()) for layer in layers if hasattr(layer, "get_seq_length")), 0)
        has_one_token = any(isinstance(each, Tensor) and each.dim() in (2, 3) and each.shape[1] == 1 for each in values)
        least = self._next_lengths.get(id(kv_cache))
        if not has_one_token or least is None or length < least:
            self._end()
        self._next_lengths.add(kv_cache, length + 1)


_of_thread, _periods = _OfThread(), cache(_Periods)


def in_period(module: nn.Module, options: Options, call: Call, is_compiling: bool) -> Call:
    """Returns the call of a module. If it is the outermost that is given a KV cache at int8, it now has a period."""
    if torch.is_grad_enabled() or is_compiling or options.is_traced or _of_thread.is_in_period:
        return call
    return partial(_call, call) if (options.precision or precision_of_caller()) == "int8" else call


def _call(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if not (found := find_cache(args, kwargs)):
        return call(*args, **kwargs)
    with compat.without_overrides():
        _periods().note_call(found[0][1], (*args, *kwargs.values()))
    step = partial(native.set_weight_period, _periods().number), partial(native.set_weight_period, 0)
    return native.call_between([setting(_of_thread, "is_in_period", True), step], call, args, kwargs)
