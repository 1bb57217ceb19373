"""Cross-entropy against class indices, alone or fused with the output layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex._ops.linear import Gradients, as_matrix, empty_gradients
from imbrex._ops.operator import operator, stock_gradients
from imbrex._ops.run import Run
from imbrex._runtime.native import native

_PROBLEM = (
    "Tensor input, Tensor target, Tensor? weight, int ignore_index, float label_smoothing, str reduction,"
    " ScalarType dtype"  # of the loss
)


def _for_native(problem: tuple[Any, ...]) -> Any:
    return native.CrossEntropy(*problem[:5], native.Reduction[problem[5]])


def _empty_outputs(run: Run, problem: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """The loss, and each row's statistics."""
    target, (reduction, dtype) = problem[1], problem[-2:]
    loss = run.empty(target.shape if reduction == "none" else (), dtype=dtype)
    return loss, run.empty((*target.shape, 3), dtype=torch.float32)


@operator(f"cross_entropy({_PROBLEM}) -> (Tensor, Tensor)", "cross_entropy")
def cross_entropy(run: Run, *problem: Any) -> tuple[Tensor, Tensor]:
    outputs = _empty_outputs(run, problem)
    run(lambda: native.cross_entropy(_for_native(problem), *outputs))
    return outputs


def stock_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    dtype: torch.dtype,
) -> Tensor:
    return F.cross_entropy(
        input.to(dtype), target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )


def _stock_backward(dloss: Tensor, statistics: Tensor, input: Tensor, *rest: Any) -> Tensor | None:
    return stock_gradients(lambda logits: stock_cross_entropy(logits, *rest), [input], dloss)[0]


@operator(
    f"cross_entropy_backward(Tensor dloss, Tensor statistics, {_PROBLEM}) -> Tensor",
    "cross_entropy",
    stock=_stock_backward,
)
def cross_entropy_backward(run: Run, dloss: Tensor, statistics: Tensor, *problem: Any) -> Tensor:
    dinput = run.empty_like(problem[0])
    run(lambda: native.cross_entropy_backward(_for_native(problem), statistics, dloss, dinput))
    return dinput


def _save(ctx: Any, outputs: tuple[Tensor, Tensor], *problem: Any) -> None:
    ctx.options = problem[3:]
    ctx.save_for_backward(outputs[1], *problem[:3])


@cross_entropy.gradient(_save)
def _(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
    return cross_entropy_backward(dloss, *ctx.saved_tensors, *ctx.options), *[None] * 6


_LINEAR_PROBLEM = f"Tensor layer_weight, Tensor? layer_bias, {_PROBLEM}"


def _launch_linear(kernel: Any, problem: tuple[Any, ...], *rest: Any) -> None:
    kernel(native.LinearCrossEntropy(_for_native(problem[2:]), *problem[:2]), *rest)


def _linear_flops(_: Any, weight: Tensor, bias: Tensor | None, input: Tensor, *rest: Any) -> int:
    return 2 * input.numel() * len(weight)


@operator(f"linear_cross_entropy({_LINEAR_PROBLEM}) -> (Tensor, Tensor)", "linear_cross_entropy", flops=_linear_flops)
def linear_cross_entropy(run: Run, *problem: Any) -> tuple[Tensor, Tensor]:
    outputs = _empty_outputs(run, problem[2:])
    run(_launch_linear, native.linear_cross_entropy, problem, *outputs)
    return outputs


def _stock_linear_backward(dloss: Tensor, statistics: Tensor, wanted: list[bool], *problem: Any) -> Any:
    layer_weight, layer_bias, input, target, *options = problem

    def forward(*layer: Any) -> Tensor:
        return stock_cross_entropy(as_matrix(F.linear(*layer)), target.flatten(), *options).view(dloss.shape)

    gradients = stock_gradients(forward, [input, layer_weight, layer_bias], dloss)
    return tuple(gradient if want else None for gradient, want in zip(gradients, wanted, strict=True))


@operator(
    f"linear_cross_entropy_backward(Tensor dloss, Tensor statistics, bool[3] wanted, {_LINEAR_PROBLEM})"
    " -> (Tensor?, Tensor?, Tensor?)",
    "linear_cross_entropy",
    flops=lambda _, *args: sum(args[2][:2]) * _linear_flops(_, *args[3:]),
    stock=_stock_linear_backward,
)
def linear_cross_entropy_backward(
    run: Run, dloss: Tensor, statistics: Tensor, wanted: list[bool], *problem: Any
) -> Gradients:
    """The gradients of the input, the layer's weight and its bias."""
    run.dtype = problem[2].dtype
    gradients = empty_gradients(run, problem[2].shape, problem[0].shape[0], wanted, False)
    kernel = native.linear_cross_entropy_backward
    run(lambda: _launch_linear(kernel, problem, statistics, dloss, native.LinearGradients(*gradients)))
    return gradients


def _save_linear(ctx: Any, outputs: tuple[Tensor, Tensor], *problem: Any) -> None:
    ctx.options = problem[5:]
    ctx.save_for_backward(outputs[1], *problem[:5])


@linear_cross_entropy.gradient(_save_linear)
def _(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
    (statistics, *tensors), needs = ctx.saved_tensors, ctx.needs_input_grad
    wanted = [needs[2], needs[0], needs[1]]
    dinput, dweight, dbias = linear_cross_entropy_backward(dloss, statistics, wanted, *tensors, *ctx.options)
    return dweight, dbias, dinput, *[None] * 6
