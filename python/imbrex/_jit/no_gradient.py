"""Puts an error into autograd's graph where a gradient would otherwise be missing unnoticed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from imbrex import _torch_compat as compat

# The error comes from an operator, so that a compiled graph raises when its backward pass runs, and not when it is
# traced.
_library = torch.library.Library("imbrex", "FRAGMENT")
_library.define("no_gradient(str reason, Tensor[] douts) -> Tensor")


def are_zero(douts: Iterable[Tensor]) -> bool:
    """Says whether all are zero. A compiled backward pass hands zeros to the results that the loss does not use."""
    return not any(dout.any() for dout in douts)


def _zero(reason: str, douts: list[Tensor]) -> Tensor:
    return douts[0].new_zeros(())


def _raise_unless_zero(reason: str, douts: list[Tensor]) -> Tensor:
    if not are_zero(douts):
        raise RuntimeError(reason)
    return _zero(reason, douts)


_library.impl("no_gradient", _raise_unless_zero, "CompositeExplicitAutograd")
torch.library.register_fake("imbrex::no_gradient", _zero, lib=_library)


def is_recorded(tensors: Iterable[Any], members: Mapping[str, Any]) -> bool:
    """Says whether autograd follows a call with these arguments, which have not been checked yet."""
    if torch.is_grad_enabled():
        for argument in (*tensors, *members.values()) if members else tensors:
            if getattr(argument, "requires_grad", False):
                return True
    # Forward mode is recorded too, so that PyTorch raises if there is a tangent.
    return compat.has_dual_level()


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reason: str, results: list[Tensor], written: int, *sources: Tensor) -> Any:
        """Ties the results to their sources, of which the first `written` were changed in place."""
        ctx.reason, ctx.kinds = reason, [(source.shape, source.dtype, source.device) for source in sources]
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*sources[:written])
        return *results, *sources[:written]

    @staticmethod
    def backward(ctx: Any, *douts: Tensor | None) -> Any:
        given = [dout.detach() for dout in douts if dout is not None]
        zero = torch.ops.imbrex.no_gradient(ctx.reason, given) if given else None
        # The gradients are zeros and not None, or a compiler would drop the operator as unused.
        gradients = [
            zero.to(device, dtype).expand(shape) if wanted and zero is not None else None
            for (shape, dtype, device), wanted in zip(ctx.kinds, ctx.needs_input_grad[3:], strict=True)
        ]
        return None, None, None, *gradients


def refuse(
    reason: str, results: Sequence[Tensor], sources: Iterable[Any], written: Iterable[Tensor] = ()
) -> list[Tensor]:
    """Returns `results`. A backward pass raises if it reaches them, or the tensors that were `written` in place.

    To write a leaf that requires a gradient is an optimiser's step: it stays a leaf, and its moments need no gradient.
    """
    bases = {tensor: tensor if (base := compat.base_of(tensor)) is None else base for tensor in written}
    stepped = {t for t, base in bases.items() if t.requires_grad and (t.is_leaf or base.is_leaf)}
    dirty = dict.fromkeys(base for tensor, base in bases.items() if tensor not in stepped)
    others = [source for source in sources if isinstance(source, Tensor) and (results or source not in stepped)]
    return list(_NoGradient.apply(reason, list(results), len(dirty), *dirty, *others)[: len(results)])


def once_differentiable(name: str, gradients: Sequence[Any], sources: Iterable[Tensor]) -> Sequence[Any]:
    """Makes the results of a backward pass raise if they are differentiated again.

    PyTorch's own decorator raises only if a `dout` requires a gradient.
    """
    if not torch.is_grad_enabled():
        return gradients
    given = [gradient.detach() for gradient in gradients if gradient is not None]
    refused = iter(refuse(f"{name} has no second derivative", given, sources))
    return [None if gradient is None else next(refused) for gradient in gradients]
