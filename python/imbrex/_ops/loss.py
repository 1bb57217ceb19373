"""Cross-entropy against class indices, alone or fused with the output layer."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import (
    FLOATS,
    autocast,
    autocast_type,
    mismatch,
    unsupported_option,
    unsupported_reason,
)
from imbrex._dispatch.operator import PRECISION, operator, stock_gradients
from imbrex._dispatch.routes import Result, is_recorded, route
from imbrex._dispatch.run import Run
from imbrex._ops.arithmetic import contiguous, mul
from imbrex._ops.chunked_loss import chunked_linear_cross_entropy
from imbrex._ops.linear import Gradients, empty_gradients
from imbrex._ops.matmul import as_matrix
from imbrex._runtime.counters import record_fallback
from imbrex._runtime.gpu.self_test import linear_precision
from imbrex._runtime.matrix_units import why_loss_is_left_to_stock
from imbrex._runtime.native import is_forced, native
from imbrex._runtime.target import is_gpu

_PROBLEM = (
    "Tensor input, Tensor target, Tensor? weight, int ignore_index, float label_smoothing, str reduction,"
    " ScalarType dtype"  # of the loss
)


def _for_native(problem: tuple[Any, ...]) -> Any:
    return native.CrossEntropy(*problem[:5], native.Reduction[problem[5]])


def _empty_outputs(run: Run, problem: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """The loss, and each row's statistics."""
    target, (reduction, dtype) = problem[1], problem[5:7]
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
    return (cross_entropy_backward(dloss, *ctx.saved_tensors, *ctx.options),)


_LINEAR_PROBLEM = f"Tensor layer_weight, Tensor? layer_bias, {_PROBLEM}, float soft_cap"  # which is 0 for none


def _launch_linear(kernel: Any, problem: tuple[Any, ...], *rest: Any) -> None:
    kernel(native.LinearCrossEntropy(_for_native(problem[2:]), *problem[:2], problem[-1]), *rest)


def _linear_flops(_: Any, weight: Tensor, bias: Tensor | None, input: Tensor, *rest: Any) -> int:
    return 2 * input.numel() * len(weight)


@operator(
    f"linear_cross_entropy({_LINEAR_PROBLEM}, {PRECISION}) -> (Tensor, Tensor)",
    "linear_cross_entropy",
    flops=_linear_flops,
)
def linear_cross_entropy(run: Run, *problem: Any) -> tuple[Tensor, Tensor]:
    outputs = _empty_outputs(run, problem[2:])
    run(_launch_linear, native.linear_cross_entropy, problem, *outputs)
    return outputs


def _stock_linear_backward(dloss: Tensor, statistics: Tensor, wanted: list[bool], *problem: Any) -> Any:
    layer_weight, layer_bias, input, target, *options, cap = problem

    def forward(*layer: Any) -> Tensor:
        logits = as_matrix(F.linear(*layer))
        return stock_cross_entropy(cap * (logits / cap).tanh() if cap else logits, target.flatten(), *options).view(
            dloss.shape
        )

    gradients = stock_gradients(forward, [input, layer_weight, layer_bias], dloss)
    return tuple(gradient if want else None for gradient, want in zip(gradients, wanted, strict=True))


@operator(
    f"linear_cross_entropy_backward(Tensor dloss, Tensor statistics, bool[3] wanted, {_LINEAR_PROBLEM}, {PRECISION})"
    " -> (Tensor?, Tensor?, Tensor?)",
    "linear_cross_entropy",
    flops=lambda _, *args: sum(args[2][:2]) * _linear_flops(_, *args[3:]),
    stock=_stock_linear_backward,
)
def linear_cross_entropy_backward(
    run: Run, dloss: Tensor, statistics: Tensor, wanted: list[bool], *problem: Any
) -> Gradients:
    """The gradients of the input, the layer's weight and its bias."""
    gradients = empty_gradients(run, problem[2].shape, problem[0].shape[0], wanted, False, problem[2].dtype)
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
    dinput, dweight, dbias = linear_cross_entropy_backward(
        dloss, statistics, wanted, *tensors, *ctx.options, ctx.precision
    )
    return dweight, dbias, dinput


@operator(
    f"linear_cross_entropy_with_gradients({_LINEAR_PROBLEM}, bool[3] wanted, {PRECISION})"
    " -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
    "linear_cross_entropy",
    flops=lambda _, *args: (1 + sum(args[-1][:2])) * _linear_flops(_, *args),
)
def linear_cross_entropy_with_gradients(run: Run, *args: Any) -> tuple[Tensor | None, ...]:
    """A mean or a sum has the same gradients whatever follows, up to a factor, so its logits are computed once."""
    problem, wanted = args[:-1], args[-1]
    outputs = _empty_outputs(run, problem[2:])
    gradients = empty_gradients(run, problem[2].shape, problem[0].shape[0], wanted, False)
    kernel = native.linear_cross_entropy_with_gradients
    run(lambda: _launch_linear(kernel, problem, *outputs, native.LinearGradients(*gradients)))
    return *outputs, *gradients


def _save_gradients(ctx: Any, outputs: tuple[Tensor, ...], *args: Any) -> None:
    ctx.options, ctx.wanted = args[5:-1], args[-1]
    ctx.save_for_backward(*outputs[1:], *args[:5])


@linear_cross_entropy_with_gradients.gradient(_save_gradients)
def _(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
    statistics, dinput, dweight, dbias, *tensors = ctx.saved_tensors
    if torch.is_grad_enabled() or not native.are_plain((dloss,)):  # a second derivative, or a batch of gradients
        arguments = dloss, statistics, ctx.wanted, *tensors, *ctx.options, ctx.precision
        dinput, dweight, dbias = linear_cross_entropy_backward(*arguments)
        return dweight, dbias, dinput
    gradients = dweight, dbias, dinput
    if compat.keeps_graph():
        return tuple(None if gradient is None else mul(gradient, dloss) for gradient in gradients)
    factor = dloss.item()
    return tuple(gradient if gradient is None or factor == 1 else gradient.mul_(factor) for gradient in gradients)


def _loss_problem(
    name: str,
    in_float32: bool,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> tuple[Any, ...] | str:
    if reason := unsupported_reason(input, target, weight) or unsupported_option(
        {"size_average": size_average, "reduce": reduce}
    ):
        return reason
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{name}: reduction must be 'none', 'mean' or 'sum', but is {reduction!r}")
    if target.is_floating_point() and target.dim() == input.dim():
        return "no kernel for targets that are probabilities"
    if (weight is not None and weight.requires_grad) or (input.dim() == 1 and target.shape == (1,)):
        return "no kernel for learned class weights, or for one row with a batch of targets"
    target = target.long() if target.dtype == torch.uint8 else target
    dtype = torch.float32 if in_float32 or autocast_type(input) is not None else input.dtype
    if weight is not None and weight.dtype in FLOATS and weight.dtype != dtype:
        return "no kernel for operands of different types"
    return input, target, weight, ignore_index, float(label_smoothing), reduction, dtype


@route("cross_entropy", [F.cross_entropy], 1 << 17)
def try_cross_entropy(*args: Any, **options: Any) -> Result:
    problem = _loss_problem("cross_entropy", False, *args, **options)
    if isinstance(problem, str):
        return problem
    # Stock saves the log-probabilities, and so lets the caller edit the logits afterwards.
    return cross_entropy(contiguous(problem[0]) if is_recorded(problem[:1], {}) else problem[0], *problem[1:])[0]


def _why_in_chunks(input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> str:
    """Returns the reason why stock's products are faster here. Wrong arguments go to the kernel, which names them."""
    if is_gpu(input.device) or torch.compiler.is_compiling() or is_forced():
        return ""
    is_layer = input.dim() > 0 and input.shape[-1:] == weight.shape[1:] and weight.numel() > 0
    fits = is_layer and (bias is None or bias.shape == weight.shape[:1]) and target.shape == input.shape[:-1]
    return why_loss_is_left_to_stock(input.dtype) if fits and target.dtype == torch.int64 else ""


def try_linear_cross_entropy(
    layer: Sequence[Any], *args: Any, in_float32: bool = False, soft_cap: float = 0, **options: Any
) -> Result:
    """`layer` holds the arguments of `linear`, and the rest are those of `cross_entropy` after its first."""
    input, weight, bias = layer = autocast(*layer)
    reason = unsupported_reason(*layer, family="gemm") or mismatch(*layer)
    problem = reason or _loss_problem("linear_cross_entropy", in_float32, input, *args, **options)
    if isinstance(problem, str):
        return problem
    if reason := _why_in_chunks(input, weight, bias, target=problem[1]):
        record_fallback("linear_cross_entropy", reason)
        arguments: tuple[Any, ...] = weight, bias, *problem, soft_cap
        return chunked_linear_cross_entropy(*arguments)
    precision = linear_precision(input, has_fp8=False)
    # In 16 bits, a gradient could underflow before it met its factor.
    is_plain = input.dtype == torch.float32 and not is_gpu(input.device) and not torch.compiler.is_compiling()
    if is_plain and problem[5] != "none" and is_recorded(layer, {}):
        wanted = [tensor is not None and tensor.requires_grad for tensor in layer]
        return linear_cross_entropy_with_gradients(weight, bias, *problem, float(soft_cap), wanted, precision)[0]
    return linear_cross_entropy(weight, bias, *problem, float(soft_cap), precision)[0]
