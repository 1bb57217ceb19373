"""Says which of stock PyTorch's calls are taken over, and when that pays. Each operator's file adds its own."""

from collections.abc import Callable
from operator import lt
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from imbrex._dispatch.eligibility import autocast_type
from imbrex._runtime import matrix_units
from imbrex._runtime.counters import record_fallback
from imbrex._runtime.linear_precision import uses_fp8
from imbrex._runtime.matrix_units import stock_has_unit, why_left_to_stock
from imbrex._runtime.measured import SMALLEST_ON_GPU
from imbrex._runtime.native import is_forced
from imbrex._runtime.precision import current_precision
from imbrex._runtime.target import is_gpu, is_unusual_host
from imbrex._torch_compat import is_any_autocast_enabled

Result = Any  # It is a tensor, or a string that says why stock has to take the call.
_Try = TypeVar("_Try", bound=Callable[..., Result])

TOO_SMALL = "stock is faster at this size"


def elements(input: Tensor, *_: Any, **__: Any) -> int:
    return input.numel()


def larger(a: Any, b: Any) -> Any:
    """Returns the larger of two sizes, which may be symbolic."""
    return max(a, b) if type(a) is type(b) is int else torch.sym_max(a, b)


def is_never_below(work: Any, least_work: int) -> bool:
    """Stands for the comparison in `Route.why_stock_is_faster`, for a caller who takes calls of any size."""
    return False


def _is_usual_float32(first: Tensor, family: str) -> bool:
    """Says whether a call is in float32, on a CPU where no matrix unit or unusual target has a say."""
    is_float32 = first.dtype is torch.float32 and not is_any_autocast_enabled()
    may_have_unit = family != "vector" and matrix_units.MATRIX_UNITS
    return is_float32 and first.is_cpu and not is_unusual_host() and not may_have_unit


class Route(NamedTuple):
    name: str
    try_kernel: Callable[..., Result]  # It has stock's signature, as the other functions here have.
    least_work: int  # Below this, a call costs more in Python than the kernel saves.
    work: Callable[..., int]
    family: str  # The kernels belong to "vector", "gemm" or "attention".
    applies: Callable[..., bool] | None  # A call that it rejects goes to stock uncounted.
    draws: Callable[..., bool] | None  # It says whether a call draws random numbers.

    def is_drawing(self, args: Any, options: dict[str, Any]) -> bool:
        """Says whether a call draws random numbers."""
        return self.draws is not None and bool(self.draws(*args, **options))

    def why_stock_is_faster(self, args: Any, options: dict[str, Any], is_below: Callable[..., Any] = lt) -> str:
        """`is_below` compares the work, which is symbolic in a traced graph, with the least that pays.

        Size has no say in a call that draws random numbers, since stock's masks are not ours, and a checkpoint or a
        cached loss has to get the same ones on every path.
        """
        if is_forced():
            return ""
        try:
            work, first = self.work(*args, **options), args[0] if args else next(iter(options.values()))
            device, is_drawing = first.device, self.is_drawing(args, options)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return "the arguments are not those of an ordinary call"
        least_work = self.least_work
        if not _is_usual_float32(first, self.family):
            if self.name == "linear" and uses_fp8(first):
                return ""
            if reason := self._why_left_at_any_size(first, args):
                return reason
            if is_gpu(device):
                least_work = SMALLEST_ON_GPU[self.family]
            elif self.family == "gemm" and self._is_16_bit_without_unit(first):
                least_work >>= 6  # Stock is that much slower without a unit for 16-bit floats.
        if is_drawing or not is_below(work, least_work):
            return ""
        return "" if self._needs_our_bits(first, is_traced=is_below is not lt) else TOO_SMALL

    def _why_left_at_any_size(self, first: Tensor, args: Any) -> str:
        is_batch = self.name == "matmul" and any(isinstance(other, Tensor) and other.dim() > 2 for other in args[1:])
        family = "batched gemm" if is_batch and not is_gpu(first.device) else self.family
        return why_left_to_stock(first.device, family, self._dtype(first))

    def _needs_our_bits(self, first: Tensor, is_traced: bool) -> bool:
        """Says whether a call has to give the very bits that it gives as a part of a fused operator, at any size.

        An adapter changes which calls are fused. In a narrow format, later roundings magnify one changed bit to the
        format's whole error, and DPO would take that for the work of an adapter that is still zero.
        """
        if self.name != "linear" and not (is_traced and self.name in ("gelu", "silu")):
            return False
        return (current_precision() == "int8" or self._is_16_bit_without_unit(first)) and not is_gpu(first.device)

    def _is_16_bit_without_unit(self, first: Tensor) -> bool:
        dtype = self._dtype(first)
        return dtype.itemsize == 2 and not stock_has_unit(dtype)

    def _dtype(self, first: Tensor) -> torch.dtype:
        return (autocast_type(first) if self.family != "vector" else None) or first.dtype

    def run(self, stock: Callable[..., Any], args: Any, options: dict[str, Any], refusal: str = "") -> Any:
        """Runs the kernel at any size, unless there is none or a `refusal`."""
        result = refusal or self.try_kernel(*args, **options)
        if not isinstance(result, str):
            return result
        record_fallback(self.name, result)
        return stock(*args, **options)

    def take(self, stock: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
        if self.applies is not None and not self.applies(*args, **options):
            return stock(*args, **options)
        return self.run(stock, args, options, self.why_stock_is_faster(args, options))

    def take_traced(self, stock: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
        """Takes a call under Dynamo, where a look at the sizes would compile the graph again for each new length."""
        if not args or not isinstance(args[0], Tensor) or (self.applies and not self.applies(*args, **options)):
            return stock(*args, **options)
        if is_gpu(args[0].device) and not is_forced():
            return self.run(stock, args, options, "ours has not been measured against a compiler's kernels")
        refusal = "" if is_forced() else self._why_left_at_any_size(args[0], args)
        return self.run(stock, args, options, refusal)


ROUTES: dict[Callable[..., Any], Route] = {}


def route(
    name: str,
    stock_calls: list[Any],
    least_work: int,
    work: Callable[..., int] = elements,
    family: str = "vector",
    applies: Callable[..., bool] | None = None,
    draws: Callable[..., bool] | None = None,
) -> Callable[[_Try], _Try]:
    """Sends `stock_calls` to the decorated function, which returns a Result."""

    def register(try_kernel: _Try) -> _Try:
        ROUTES.update(dict.fromkeys(stock_calls, Route(name, try_kernel, least_work, work, family, applies, draws)))
        return try_kernel

    return register


def call_routed(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return ROUTES[stock].take(stock, args, options) if stock in ROUTES else stock(*args, **options)


def is_recorded(args: Any, options: dict[str, Any]) -> bool:
    """Says whether autograd will record a call."""
    values = *args, *options.values()
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in values)
