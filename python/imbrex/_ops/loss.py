"""Cross-entropy against class indices."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from imbrex._operator import Run, operator, stock_gradients
from imbrex._runtime import native

_PROBLEM = "Tensor input, Tensor target, Tensor? weight, int ignore_index, float label_smoothing, str reduction"


def _launch(kernel: Any, problem: tuple[Any, ...], *tensors: Tensor) -> None:
    kernel(native.CrossEntropy(*problem[:-1], native.Reduction[problem[-1]]), *tensors)


@operator(f"cross_entropy({_PROBLEM}) -> (Tensor, Tensor)", "cross_entropy")
def cross_entropy(run: Run, *problem: Any) -> tuple[Tensor, Tensor]:
    target, reduction = problem[1], problem[-1]
    outputs = run.empty(target.shape if reduction == "none" else ()), run.empty((*target.shape, 3))
    run(_launch, native.cross_entropy, problem, *outputs)
    return outputs


def stock_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, label_smoothing: float, reduction: str
) -> Tensor:
    return F.cross_entropy(
        input, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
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
    run(_launch, native.cross_entropy_backward, problem, statistics, dloss, dinput)
    return dinput


def _save(ctx: Any, outputs: tuple[Tensor, Tensor], *problem: Any) -> None:
    ctx.options = problem[3:]
    ctx.save_for_backward(outputs[1], *problem[:3])


@cross_entropy.gradient(_save)
def _(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
    return cross_entropy_backward(dloss, *ctx.saved_tensors, *ctx.options), *[None] * 5
