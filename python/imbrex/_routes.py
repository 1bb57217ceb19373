"""Which of stock PyTorch's calls `optimize` takes over, and when that pays."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex import _attempts
from imbrex._profile import record_fallback


def _elements(*args: Any, **options: Any) -> int:
    return max(value.numel() for value in (*args, *options.values()) if isinstance(value, Tensor))


def _linear_work(input: Tensor, weight: Tensor, *_: Any, **options: Any) -> int:
    return input.numel() * weight.numel() // max(1, input.shape[-1] if input.dim() else 1)


def _attention_work(query: Tensor, key: Tensor, *_: Any, **options: Any) -> int:
    return query.numel() * (key.shape[-2] if key.dim() > 1 else 0)


def _patch_work(input: Tensor, weight: Tensor, *_: Any, **options: Any) -> int:
    return input.numel() * weight.shape[0]


def _is_dropping(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> bool:
    return training and p != 0


class Route(NamedTuple):
    name: str
    attempt: Callable[..., Tensor | str]
    least_work: int  # below this, a call costs more in Python than the kernel saves
    work: Callable[..., int] = _elements
    applies: Callable[..., bool] | None = None  # the other calls are not ours to count

    def take(self, stock: Callable[..., Any], args: Any, options: dict[str, Any], refusal: str = "") -> Any:
        if self.applies is not None and not self.applies(*args, **options):
            return stock(*args, **options)
        if not refusal and self.work(*args, **options) < self.least_work and not is_forced():
            refusal = "stock is faster at this size"
        result = refusal or self.attempt(*args, **options)
        if not isinstance(result, str):
            return result
        record_fallback(self.name, result)
        return stock(*args, **options)


def is_forced() -> bool:
    return os.environ.get("IMBREX_FORCE") == "1"


_ADD = Route("add", _attempts.add, 1 << 18)
_MUL = Route("mul", _attempts.mul, 1 << 18)
_SOFTMAX = Route("softmax", _attempts.softmax, 1 << 15)
_LAYER_NORM = Route("layer_norm", _attempts.layer_norm, 1 << 15)

ROUTES: dict[Callable[..., Any], Route] = {
    **dict.fromkeys([torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__], _ADD),
    **dict.fromkeys([torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__], _MUL),
    **dict.fromkeys([F.softmax, torch.softmax, Tensor.softmax], _SOFTMAX),
    **dict.fromkeys([F.layer_norm, torch.layer_norm], _LAYER_NORM),
    F.linear: Route("linear", _attempts.linear, 1 << 21, _linear_work),
    F.conv2d: Route("linear", _attempts.patch_embedding, 1 << 21, _patch_work, _attempts.is_patch_embedding),
    F.gelu: Route("gelu", _attempts.gelu, 1 << 14),
    F.dropout: Route("dropout", _attempts.dropout, 1 << 12, applies=_is_dropping),
    F.cross_entropy: Route("cross_entropy", _attempts.cross_entropy, 1 << 16),
    F.scaled_dot_product_attention: Route(
        "scaled_dot_product_attention", _attempts.scaled_dot_product_attention, 1 << 17, _attention_work
    ),
}
