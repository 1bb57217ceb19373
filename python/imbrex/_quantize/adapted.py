"""Defers the sum of a quantised stack and a low-rank update, which is how LoRA adapts experts.

In every forward pass, PEFT computes `torch.baddbmm(stack, left, right)` and gives the model that as its weight. The sum
would be at full width, and would be kept for the backward pass. So we return a tensor that only remembers its terms,
and a grouped product with it is `x @ stack + (x @ left) @ right`. Any other use computes the sum after all.
"""

from typing import Any

import torch
from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import autocast_type, unsupported_reason
from imbrex._dispatch.operator import ImbrexFunction
from imbrex._ops.grouped_mm import try_grouped_mm
from imbrex._quantize.products import ON_BLOCKS, Matrices
from imbrex._runtime.calls import DESCRIBING
from imbrex._runtime.modes import OwnTensor

_SWAPS = {(-2, -1), (-1, -2), (1, 2), (2, 1)}


class AdaptedStack(OwnTensor):
    stack: Matrices
    left: Tensor
    right: Tensor
    source: "AdaptedStack | None"  # This one is the transposed view of that.
    result: Tensor | None  # It holds the sum once that is computed, and gets all calls from then on.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls) and first._is_deferred():
            if func in DESCRIBING:
                with compat.without_subclass_overrides():
                    return func(*args, **kwargs)
            if func in (Tensor.transpose, torch.transpose) and args[1:] in _SWAPS:
                stack = first.stack._replace(is_transposed=not first.stack.is_transposed)
                return _defer(stack, first.right.mT, first.left.mT, source=first)
        if func is compat.grouped_mm and len(args) > 1 and isinstance(args[1], cls) and not isinstance(first, cls):
            product = args[1]._grouped_mm(args[0], *args[2:], **kwargs)
            if product is not NotImplemented:
                return product
        args, kwargs = compat.tree_map_only(cls, cls._computed, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = compat.tree_map_only(cls, lambda each: each._computed().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def _is_deferred(self) -> bool:
        return self.result is None and (self.source is None or self.source._is_deferred())

    def _computed(self) -> Tensor:
        if self.result is None:
            with torch.set_grad_enabled(self.left.requires_grad or self.right.requires_grad):
                self.result = self._sum() if self.source is None else self.source._computed().mT
        return self.result

    def _sum(self) -> Tensor:
        stored = self.stack.stored
        weight = stored.widened() if stored.is_transposed == self.stack.is_transposed else stored.widened().mT
        with torch.autocast(weight.device.type, enabled=False):
            return torch.baddbmm(weight, self.left, self.right)

    def _grouped_mm(self, input: Tensor, *args: Any, **options: Any) -> Any:
        if not self._is_deferred():
            return NotImplemented
        narrow = try_grouped_mm(input, self.left, *args, **options)  # Stock's own refuses most ranks.
        update = narrow if isinstance(narrow, str) else try_grouped_mm(narrow, self.right, *args, **options)
        if isinstance(update, str):
            return NotImplemented
        product = ON_BLOCKS[compat.grouped_mm](input, self.stack, *args, **options)
        return product if product is NotImplemented else product + update


class _Link(ImbrexFunction):
    """Gives the deferred sum a place in the graph, for whatever reaches it without `__torch_function__`."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.factors = left, right  # A checkpoint counts saved tensors, and a trial call must add none.
        shape = *left.shape[:2], right.shape[2]
        return compat.make_wrapper_subclass(AdaptedStack, shape, dtype=left.dtype, device=left.device)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor]:
        left, right = ctx.factors
        return dout @ right.mT, left.mT @ dout


def _defer(stack: Matrices, left: Tensor, right: Tensor, source: AdaptedStack | None = None) -> Tensor:
    total: AdaptedStack = _Link.apply(left, right)
    total.stack, total.left, total.right, total.source, total.result = stack, left, right, source, None
    return total


def deferred_baddbmm(input: Any, *factors: Any, beta: Any = 1, alpha: Any = 1, **options: Any) -> Any:
    """Takes `torch.baddbmm` as the functions in `ON_BLOCKS` take their calls."""
    if type(input) is not Matrices or len(factors) != 2 or options or beta != 1 or unsupported_reason(*factors):
        return NotImplemented
    (left, right), stored = factors, input.stored
    if autocast_type(left) or not left.dtype == right.dtype == stored.dtype or left.device != stored.blocks.device:
        return NotImplemented
    if not left.dim() == right.dim() == 3 or left.shape[::2] != right.shape[:2]:
        return NotImplemented
    sizes = (left.shape[1], right.shape[2])[:: 1 if input.is_transposed == stored.is_transposed else -1]
    if (len(left), *sizes) != stored.shape:
        return NotImplemented
    # The factors are copied, since stock would have read them now. So are the references to the blocks.
    left, right = (factor.clone(memory_format=torch.contiguous_format) for factor in (left, right))
    return _defer(input._replace(stored=stored.mapped(Tensor.detach)), left, right * alpha)
