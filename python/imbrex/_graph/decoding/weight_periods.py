"""Lets the steps of one generated sequence trust the weights that are kept in int8.

A matmul compares a kept weight with its source at every use. In decoding that would read four times the bytes that
int8 saves. So a sequence is one period, in which each source is read once. A new period begins with each prompt, and
whenever PyTorch shows that a parameter has changed. Within a period, a matmul still compares a few of the values.
"""

import itertools
import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._eager.module_call import Call
from imbrex._eager.options import Options
from imbrex._graph.decoding.sequence import ByCache
from imbrex._graph.kv_cache import find_cache
from imbrex._runtime.native import native
from imbrex._runtime.precision import precision_of_caller
from imbrex._runtime.steps import setting

_numbers = itertools.count(1)


class _OfThread(threading.local):
    is_in_period = False


_of_thread = _OfThread()


class _Period:
    def __init__(self, module: nn.Module) -> None:
        tensors = itertools.chain(module.parameters(), module.buffers())
        self._weights = [each for each in tensors if each.dim() > 1 and native.are_plain((each,))]
        self._has_versions = not any(weight.is_inference() for weight in self._weights)
        self.number, self._module, self._marks = next(_numbers), id(module), self._current_marks()

    def _current_marks(self) -> list[int] | None:
        if not self._has_versions:
            return None
        return [*map(compat.version_of, self._weights), *map(Tensor.data_ptr, self._weights)]

    def goes_on(self, module: nn.Module) -> bool:
        return self._has_versions and id(module) == self._module and self._current_marks() == self._marks


def in_period(module: nn.Module, options: Options, call: Call, is_compiling: bool) -> Call:
    """Returns the call of a module. If it is the outermost that is given a KV cache at int8, it now has a period."""
    if torch.is_grad_enabled() or is_compiling or options.is_traced or _of_thread.is_in_period:
        return call
    if (options.precision or precision_of_caller()) != "int8":
        return call
    if options.model.periods is None:
        options.model.periods = ByCache()
    return partial(_call, module, options.model.periods, call)


def _is_next_token(kv_cache: Any, values: tuple[Any, ...]) -> bool:
    has_one_token = any(isinstance(each, Tensor) and each.dim() in (2, 3) and each.shape[1] == 1 for each in values)
    own = getattr(kv_cache, "self_attention_cache", kv_cache)
    layers = (layer for layer in getattr(own, "layers", ()) if hasattr(layer, "get_seq_length"))
    return has_one_token and any(layer.get_seq_length() > 0 for layer in layers)


def _call(module: nn.Module, periods: ByCache[_Period], call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if not (found := find_cache(args, kwargs)):
        return call(*args, **kwargs)
    kv_cache = found[0][1]
    with compat.without_overrides():
        period = periods.get(id(kv_cache))
        if period is None or not _is_next_token(kv_cache, (*args, *kwargs.values())) or not period.goes_on(module):
            period = periods.add(kv_cache, _Period(module))
    step = partial(native.set_weight_period, period.number), partial(native.set_weight_period, 0)
    return native.call_between([setting(_of_thread, "is_in_period", True), step], call, args, kwargs)
