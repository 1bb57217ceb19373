"""Which of stock PyTorch's calls are taken over, and when that pays."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex import _attempts
from imbrex._ops.eligibility import autocast_type
from imbrex._runtime.device_guard import is_gpu
from imbrex._runtime.matrix_units import why_stock_multiplies
from imbrex._runtime.native import constant_when_traced
from imbrex._runtime.self_test import uses_fp8
from imbrex._tools.profile import record_fallback

_FAMILIES = {"linear": "gemm", "matmul": "gemm", "scaled_dot_product_attention": "attention"}


def _elements(*tensors: Tensor) -> int:
    return max([tensor.numel() for tensor in tensors])


def _product_work(input: Tensor, other: Tensor, *_: Tensor) -> int:
    """Multiply-adds, where a few rows count for more: they still have to read all of `other`."""
    depth = input.shape[-1] if input.dim() else 1
    batch = other.shape[:-2].numel() if other.dim() > 2 else 1
    return (input.numel() // ((depth or 1) * (batch or 1)) + 16) * other.numel()


def _attention_work(query: Tensor, key: Tensor, *_: Tensor) -> int:
    """A few queries leave most lanes of a vector idle."""
    return query.numel() * key.shape[-2] if key.dim() > 1 and query.dim() > 1 and query.shape[-2] >= 8 else 0


def _is_dropping(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> bool:
    return training and p != 0


class Route(NamedTuple):
    name: str
    attempt: Callable[..., Tensor | str]
    least_work: int  # below this, a call costs more in Python than the kernel saves
    work: Callable[..., int] = _elements  # of the tensor arguments
    applies: Callable[..., bool] | None = None  # the other calls are not ours to count

    def take(self, stock: Callable[..., Any], args: Any, options: dict[str, Any], refusal: str = "") -> Any:
        if self.applies is not None and not self.applies(*args, **options):
            return stock(*args, **options)
        refusal = refusal or self._why_stock_is_faster(args, options)
        result = refusal or self.attempt(*args, **options)
        if not isinstance(result, str):
            return result
        record_fallback(self.name, result)
        return stock(*args, **options)

    def _why_stock_is_faster(self, args: Any, options: dict[str, Any]) -> str:
        tensors = [value for value in (*args, *options.values()) if isinstance(value, Tensor)]
        if not tensors or is_forced() or (self.name == "linear" and uses_fp8(tensors[0])):
            return ""
        device, dtype = tensors[0].device, autocast_type(tensors[0]) or tensors[0].dtype
        family = _FAMILIES.get(self.name)
        if family and (reason := why_stock_multiplies(device, family, dtype)):
            return reason
        # A traced graph must not depend on the sizes, or each new length would compile it again.
        if torch.compiler.is_dynamo_compiling() or any(t.is_nested or type(t.numel()) is not int for t in tensors):
            return ""
        least_work = self.least_work
        if is_gpu(device):
            least_work <<= 9 if family else 5  # an estimate: Python takes as long as it did, and the kernel far less
        elif family == "gemm" and dtype.itemsize == 2:
            least_work >>= 6  # without a unit for them, stock is that much slower
        return "stock is faster at this size" if self.work(*tensors) < least_work else ""


@constant_when_traced
def is_forced() -> bool:
    return os.environ.get("IMBREX_FORCE") == "1"


def _product(name: str, attempt: Callable[..., Tensor | str]) -> Route:
    return Route(name, attempt, 1 << 23, _product_work)


def _biased_product(name: str, attempt: Callable[..., Tensor | str]) -> Route:
    return Route(name, attempt, 1 << 23, lambda _, *factors: _product_work(*factors))


_ROUTES: list[tuple[list[Any], Route]] = [
    ([torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__], Route("add", _attempts.add, 1 << 18)),
    ([torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__], Route("mul", _attempts.mul, 1 << 18)),
    ([F.softmax, torch.softmax, Tensor.softmax], Route("softmax", _attempts.softmax, 1 << 18)),
    ([F.layer_norm, torch.layer_norm], Route("layer_norm", _attempts.layer_norm, 1 << 18)),
    ([F.rms_norm, torch.rms_norm], Route("rms_norm", _attempts.rms_norm, 1 << 15)),
    ([F.gelu], Route("gelu", _attempts.gelu, 1 << 17)),
    ([F.silu], Route("silu", _attempts.silu, 1 << 18)),
    ([F.dropout], Route("dropout", _attempts.dropout, 1 << 13, applies=_is_dropping)),
    ([F.embedding], Route("embedding", _attempts.embedding, 1 << 18)),
    ([F.cross_entropy], Route("cross_entropy", _attempts.cross_entropy, 1 << 17)),
    ([F.linear], _product("linear", _attempts.linear)),
    ([torch.matmul, Tensor.matmul, Tensor.__matmul__], _product("matmul", _attempts.matmul)),
    ([torch.mm, Tensor.mm], _product("matmul", _attempts.mm)),
    ([torch.bmm, Tensor.bmm], _product("matmul", _attempts.bmm)),
    ([torch.addmm, Tensor.addmm], _biased_product("linear", _attempts.addmm)),
    ([torch.baddbmm, Tensor.baddbmm], _biased_product("matmul", _attempts.baddbmm)),
    (
        [F.conv2d],
        Route(
            "linear",
            _attempts.patch_embedding,
            1 << 20,
            lambda x, w, *_: x.numel() * len(w),
            _attempts.is_patch_embedding,
        ),
    ),
    (
        [F.scaled_dot_product_attention],
        Route("scaled_dot_product_attention", _attempts.scaled_dot_product_attention, 1 << 19, _attention_work),
    ),
]
ROUTES: dict[Callable[..., Any], Route] = {function: route for functions, route in _ROUTES for function in functions}


def call_routed(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return ROUTES[stock].take(stock, args, options) if stock in ROUTES else stock(*args, **options)
