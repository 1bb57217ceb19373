"""Pairs a forward and a backward kernel into one operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from imbrex._jit import no_gradient, registry, tracing
from imbrex._jit.comparison import Comparison, compare
from imbrex._jit.kernel import Kernel
from imbrex._jit.modifier import ScoreModifier
from imbrex._ops.dropout import draw_seed
from imbrex._runtime.modes import observed

Saved = Callable[..., Sequence[Tensor]]


class Differentiable:
    """Call it as its forward kernel. Keywords go to whichever of the two kernels has such a member."""

    def __init__(self, forward: Kernel, backward: Callable[..., Any], saved: Saved | None, outputs: int) -> None:
        self._forward, self._backward, self._saved, self._outputs = forward, backward, saved, outputs
        self._key = registry.register(self, (forward._key, getattr(backward, "_key", None), outputs))

    def __reduce__(self) -> tuple[Any, ...]:
        return Differentiable, (self._forward, self._backward, self._saved, self._outputs)

    @observed
    def __call__(self, /, *inputs: Tensor, seed: Tensor | None = None, **members: float) -> Any:
        if not (inputs and isinstance(inputs[0], Tensor)):
            # This call raises an error that says what is wrong.
            return self._forward._outputs(inputs, None, seed, members)
        keywords = " ".join(members)
        if seed is None and tracing.draws_and_updates(self._forward._key, inputs[0].device, keywords)[0]:
            seed = draw_seed(inputs[0].device)
        if torch.compiler.is_dynamo_compiling():
            outputs = torch.ops.imbrex.user_operator(self._key, list(inputs), seed, keywords, list(members.values()))
        else:
            outputs = self._apply(inputs, seed, members)
        return outputs[0] if self._outputs == 1 else tuple(outputs)

    def check(self, formula: Callable[..., Any], /, *inputs: Tensor, **keywords: Any) -> Comparison:
        """Compares results and gradients with those of `formula(*inputs)` in float64, and raises AssertionError."""
        return compare(lambda *tensors: self(*tensors, **keywords), formula, inputs, gradients=True)

    def _apply(self, inputs: Sequence[Tensor], seed: Tensor | None, members: dict[str, float]) -> Any:
        build = self._forward._builds_for(inputs[0].device, tuple(members))[0]
        if build.updated:
            raise TypeError(f"{build.name} has an InOut operand, so it cannot be differentiated")
        if build.unknown and isinstance(self._backward, Kernel):
            backward = self._backward._builds_for(inputs[0].device, tuple(members))[0]
            if unknown := [keyword for keyword in build.unknown if keyword in backward.unknown]:
                raise TypeError(f"neither {build.name} nor {backward.name} has a member named {unknown[0]}")
        outputs = _Paired.apply(self, members, seed, *inputs)[1:]
        if members and no_gradient.is_recorded((), members):
            reason = f"{build.name} has no gradient for a member: make that tensor an operand"
            return no_gradient.refuse(reason, [output.detach() for output in outputs], [*inputs, *members.values()])
        return outputs


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pair: Differentiable, members: dict[str, float], seed: Tensor | None, *inputs: Tensor) -> Any:
        outputs = pair._forward._outputs(inputs, None, seed, members, strict=False)
        saved = inputs if pair._saved is None else pair._saved(*inputs, *outputs)
        ctx.pair, ctx.members, ctx.are_floats = pair, members, [tensor.is_floating_point() for tensor in inputs]
        anchor = torch.empty(0)  # It leads a second derivative back to this call, whatever else is saved.
        ctx.save_for_backward(anchor, seed, *([saved] if isinstance(saved, Tensor) else saved))
        return anchor, *outputs[: pair._outputs]

    @staticmethod
    def backward(ctx: Any, _: Tensor, *douts: Tensor) -> Any:
        (anchor, seed, *saved), backward = ctx.saved_tensors, ctx.pair._backward
        with torch.no_grad():
            if isinstance(backward, Kernel):
                gradients = backward._outputs([*douts, *saved], None, seed, ctx.members, strict=False)
            else:
                gradients = backward(*douts, *saved, **ctx.members, **({} if seed is None else {"seed": seed}))
        gradients = [gradients] if isinstance(gradients, Tensor) else list(gradients)
        if len(gradients) > sum(ctx.are_floats):
            raise TypeError(f"{backward} gives {len(gradients)} gradients, for {sum(ctx.are_floats)} inputs of floats")
        remaining = iter(no_gradient.once_differentiable(ctx.pair._forward._source.name, gradients, [anchor, *douts]))
        results = [next(remaining, None) if is_float else None for is_float in ctx.are_floats]
        for number, (result, wanted) in enumerate(zip(results, ctx.needs_input_grad[3:], strict=True)):
            if wanted and result is None:
                raise TypeError(f"argument {number} requires a gradient, but {backward} gives none for it")
        return None, None, None, *results


def differentiable(
    forward: Kernel, backward: Callable[..., Any], saved: Saved | None = None, *, outputs: int = 1
) -> Differentiable:
    """Pairs two kernels into an operator that autograd and `torch.compile` understand.

    backward: a kernel or a function. It takes the results' gradients and then the saved tensors, and gives the
        gradients of the floating-point inputs, in order.
    saved: picks those tensors from the forward kernel's inputs and outputs. The default is all of its inputs.
    outputs: how many of the forward kernel's outputs are results. The others serve only the backward pass.
    """
    if isinstance(forward, ScoreModifier):
        raise TypeError("attention with a score modifier is differentiable as it is")
    if not isinstance(forward, Kernel) or not callable(backward):
        raise TypeError("differentiable takes a kernel from imbrex.jit, and a kernel or a function for its gradients")
    return Differentiable(forward, backward, saved, outputs)
