"""Takes over cross-entropy against class indices, alone or fused with the output layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
from imbrex._dispatch.operator import PRECISION, Gradients, operator, stock_gradients
from imbrex._dispatch.routes import Result, is_recorded, route
from imbrex._dispatch.run import Run
from imbrex._ops.arithmetic import contiguous, mul
from imbrex._ops.chunked_loss import biased_linear, chunked_linear_cross_entropy
from imbrex._ops.linear_gradients import LayerGradients, empty_gradients
from imbrex._ops.matmul import as_matrix
from imbrex._ops.quantized import precision_for_blocks, why_blocks_are_unread
from imbrex._ops.quantized_format import stock_dequantize
from imbrex._runtime.counters import record_fallback
from imbrex._runtime.linear_precision import linear_precision
from imbrex._runtime.matrix_units import why_loss_is_left_to_stock
from imbrex._runtime.native import is_forced, native
from imbrex._runtime.target import is_gpu

_PROBLEM = (
    "Tensor input, Tensor target, Tensor? weight, int ignore_index, float label_smoothing, str reduction,"
    " ScalarType dtype"
)
_FUSED_PROBLEM = f"Tensor layer_weight, Tensor? layer_bias, {_PROBLEM}, float soft_cap"


class _Problem(NamedTuple):
    """Holds the arguments that _PROBLEM declares."""

    input: Tensor
    target: Tensor
    weight: Tensor | None  # It has a number for each class.
    ignore_index: int
    label_smoothing: float
    reduction: str
    dtype: torch.dtype  # The loss gets this type.

    def for_native(self) -> dict[str, Any]:
        return {
            "input": self.input,
            "target": self.target,
            "class_weight": self.weight,
            "ignore_index": self.ignore_index,
            "label_smoothing": self.label_smoothing,
            "reduction": self.reduction,
        }

    def empty_outputs(self, run: Run) -> tuple[Tensor, Tensor]:
        """Allocates the loss, and each row's statistics."""
        loss = run.empty(self.target.shape if self.reduction == "none" else (), dtype=self.dtype)
        return loss, run.empty((*self.target.shape, 3), dtype=torch.float32)

    def stock(self, logits: Tensor) -> Tensor:
        """Computes the loss of other logits, with stock's call."""
        return F.cross_entropy(
            logits.to(self.dtype),
            self.target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class _FusedProblem(NamedTuple):
    """Holds the arguments that _FUSED_PROBLEM declares. The loss's `input` is the layer's."""

    layer_weight: Tensor
    layer_bias: Tensor | None
    loss: _Problem
    soft_cap: float  # Zero stands for none.

    @staticmethod
    def of(arguments: Sequence[Any]) -> "_FusedProblem":
        layer_weight, layer_bias, *loss, soft_cap = arguments
        return _FusedProblem(layer_weight, layer_bias, _Problem(*loss), soft_cap)

    def for_native(self) -> dict[str, Any]:
        return self.loss.for_native() | {
            "weight": self.layer_weight,
            "bias": self.layer_bias,
            "soft_cap": self.soft_cap,
        }

    def empty_gradients(self, run: Run, wanted: Sequence[bool]) -> LayerGradients:
        input, classes = self.loss.input, self.layer_weight.shape[0]
        return empty_gradients(run, input.shape, classes, wanted, column_major=False, dtype=input.dtype)


@operator(f"cross_entropy({_PROBLEM}) -> (Tensor, Tensor)", "cross_entropy")
def cross_entropy(run: Run, *arguments: Any) -> tuple[Tensor, Tensor]:
    problem = _Problem(*arguments)
    loss, statistics = problem.empty_outputs(run)
    run("cross_entropy", **problem.for_native(), loss=loss, statistics=statistics)
    return loss, statistics


def _stock_backward(dloss: Tensor, statistics: Tensor, *arguments: Any) -> Tensor | None:
    problem = _Problem(*arguments)
    (dinput,) = stock_gradients(problem.stock, [problem.input], dloss)
    return dinput


@operator(
    f"cross_entropy_backward(Tensor dloss, Tensor statistics, {_PROBLEM}) -> Tensor",
    "cross_entropy",
    stock=_stock_backward,
)
def cross_entropy_backward(run: Run, dloss: Tensor, statistics: Tensor, *arguments: Any) -> Tensor:
    problem = _Problem(*arguments)
    dinput = run.empty_like(problem.input)
    run("cross_entropy_backward", **problem.for_native(), statistics=statistics, dloss=dloss, dinput=dinput)
    return dinput


def _save(
    ctx: Any, outputs: tuple[Tensor, Tensor], input: Tensor, target: Tensor, weight: Tensor | None, **options: Any
) -> None:
    (_, statistics), ctx.options = outputs, options
    ctx.save_for_backward(statistics, input, target, weight)


@cross_entropy.gradient(_save)
def _(ctx: Any, dloss: Tensor) -> Gradients:
    return {"input": cross_entropy_backward(dloss, *ctx.saved_tensors, **ctx.options)}


def _matmul_flops(layer_weight: Tensor, input: Tensor) -> int:
    return 2 * input.numel() * layer_weight.shape[0]


def _gradient_flops(layer_weight: Tensor, input: Tensor, wanted: list[bool]) -> int:
    wants_input, wants_weight, _ = wanted
    return (wants_input + wants_weight) * _matmul_flops(layer_weight, input)


@operator(
    f"linear_cross_entropy({_FUSED_PROBLEM}, {PRECISION}) -> (Tensor, Tensor)",
    "linear_cross_entropy",
    flops=_matmul_flops,
)
def linear_cross_entropy(run: Run, *arguments: Any) -> tuple[Tensor, Tensor]:
    problem = _FusedProblem.of(arguments)
    loss, statistics = problem.loss.empty_outputs(run)
    run("linear_cross_entropy", **problem.for_native(), loss=loss, statistics=statistics)
    return loss, statistics


def _stock_linear_backward(dloss: Tensor, statistics: Tensor, wanted: list[bool], *arguments: Any) -> Any:
    layer_weight, layer_bias, loss, cap = _FusedProblem.of(arguments)
    by_rows = loss._replace(target=loss.target.flatten())

    if layer_weight.dtype == torch.uint8:
        layer_weight = stock_dequantize(layer_weight, loss.input.shape[-1]).to(loss.input.dtype)

    def forward(*layer: Any) -> Tensor:
        logits = as_matrix(biased_linear(*layer))
        return by_rows.stock(cap * (logits / cap).tanh() if cap else logits).view(dloss.shape)

    gradients = stock_gradients(forward, [loss.input, layer_weight, layer_bias], dloss)
    return tuple(gradient if want else None for gradient, want in zip(gradients, wanted, strict=True))


@operator(
    f"linear_cross_entropy_backward(Tensor dloss, Tensor statistics, bool[3] wanted, {_FUSED_PROBLEM}, {PRECISION})"
    " -> (Tensor?, Tensor?, Tensor?)",
    "linear_cross_entropy",
    flops=_gradient_flops,
    stock=_stock_linear_backward,
)
def linear_cross_entropy_backward(
    run: Run, dloss: Tensor, statistics: Tensor, wanted: list[bool], *arguments: Any
) -> LayerGradients:
    """Returns the `wanted` gradients: of the input, of the layer's weight and of its bias."""
    problem = _FusedProblem.of(arguments)
    dinput, dweight, dbias = problem.empty_gradients(run, wanted)
    run(
        "linear_cross_entropy_backward",
        **problem.for_native(),
        statistics=statistics,
        dloss=dloss,
        dinput=dinput,
        dweight=dweight,
        dbias=dbias,
    )
    return dinput, dweight, dbias


def _save_linear(
    ctx: Any,
    outputs: tuple[Tensor, ...],
    layer_weight: Tensor,
    layer_bias: Tensor | None,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    **options: Any,
) -> None:
    """Also saves the gradients, if they are among the outputs."""
    options.pop("wanted", None)
    (_, statistics, *gradients), ctx.options = outputs, options
    ctx.save_for_backward(statistics, layer_weight, layer_bias, input, target, weight, *gradients)


@linear_cross_entropy.gradient(_save_linear)
def _linear_backward(ctx: Any, dloss: Tensor) -> Gradients:
    statistics, layer_weight, layer_bias, input, target, weight, *_ = ctx.saved_tensors
    wanted = [ctx.needs.input, ctx.needs.layer_weight, ctx.needs.layer_bias]
    tensors = layer_weight, layer_bias, input, target, weight
    dinput, dweight, dbias = linear_cross_entropy_backward(
        dloss, statistics, wanted, *tensors, **ctx.options, precision=ctx.precision
    )
    return {"input": dinput, "layer_weight": dweight, "layer_bias": dbias}


@operator(
    f"linear_cross_entropy_with_gradients({_FUSED_PROBLEM}, bool[3] wanted, {PRECISION})"
    " -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
    "linear_cross_entropy",
    flops=lambda layer_weight, input, wanted: (
        _matmul_flops(layer_weight, input) + _gradient_flops(layer_weight, input, wanted)
    ),
)
def linear_cross_entropy_with_gradients(run: Run, *arguments: Any) -> tuple[Tensor | None, ...]:
    """A mean or a sum has the same gradients whatever follows, up to a factor, so its logits are computed once."""
    *others, wanted = arguments
    problem = _FusedProblem.of(others)
    (loss, statistics), (dinput, dweight, dbias) = problem.loss.empty_outputs(run), problem.empty_gradients(run, wanted)
    run(
        "linear_cross_entropy_with_gradients",
        **problem.for_native(),
        loss=loss,
        statistics=statistics,
        dinput=dinput,
        dweight=dweight,
        dbias=dbias,
    )
    return loss, statistics, dinput, dweight, dbias


@linear_cross_entropy_with_gradients.gradient(_save_linear)
def _(ctx: Any, dloss: Tensor) -> Gradients:
    if torch.is_grad_enabled() or not native.are_plain((dloss,)):  # It is a second derivative, or a batch of gradients.
        return _linear_backward(ctx, dloss)
    *_, dinput, dweight, dbias = ctx.saved_tensors
    named = {"layer_weight": dweight, "layer_bias": dbias, "input": dinput}
    gradients = {name: gradient for name, gradient in named.items() if gradient is not None}
    if compat.keeps_graph():
        return {name: mul(gradient, dloss) for name, gradient in gradients.items()}
    factor = dloss.item()
    return {name: gradient if factor == 1 else gradient.mul_(factor) for name, gradient in gradients.items()}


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
) -> _Problem | str:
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
    ignore_index = int(ignore_index) if isinstance(ignore_index, Tensor) else ignore_index
    return _Problem(input, target, weight, ignore_index, float(label_smoothing), reduction, dtype)


@route("cross_entropy", [F.cross_entropy], 1 << 17)
def try_cross_entropy(*args: Any, **options: Any) -> Result:
    problem = _loss_problem("cross_entropy", False, *args, **options)
    if isinstance(problem, str):
        return problem
    if is_recorded([problem.input], {}):  # Stock saves the log-probabilities, and so lets the caller edit the logits.
        problem = problem._replace(input=contiguous(problem.input))
    return cross_entropy(*problem)[0]


def _why_in_chunks(input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> str:
    """Returns the reason why stock's products are faster here. Wrong arguments go to the kernel, which names them."""
    if is_gpu(input.device) or torch.compiler.is_compiling() or is_forced():
        return ""
    is_layer = input.dim() > 0 and input.shape[-1:] == weight.shape[1:] and weight.numel() > 0
    fits = is_layer and (bias is None or bias.shape == weight.shape[:1]) and target.shape == input.shape[:-1]
    return why_loss_is_left_to_stock(input.dtype) if fits and target.dtype == torch.int64 else ""


def try_linear_cross_entropy(
    layer: Sequence[Any],
    *args: Any,
    in_float32: bool = False,
    soft_cap: float = 0,
    keeps_bias_type: bool = False,
    **options: Any,
) -> Result:
    """`layer` holds the arguments of `linear`, and the rest are those of `cross_entropy` after its first.

    The weight may be blocks in imbrex's own format.
    `keeps_bias_type` lets the bias be wider than the layer, as one that is added after it is under autocast.
    """
    alike = autocast(*layer[: 2 if keeps_bias_type else 3])
    input, weight, bias = layer = (*alike, *layer[len(alike) :])
    is_quantized = weight.dtype == torch.uint8
    reason = (why_blocks_are_unread(*layer) if is_quantized else unsupported_reason(*layer, family="gemm")) or mismatch(
        *alike
    )
    problem = reason or _loss_problem("linear_cross_entropy", in_float32, input, *args, **options)
    if isinstance(problem, str):
        return problem
    if reason := _why_in_chunks(input, weight, bias, problem.target):
        record_fallback("linear_cross_entropy", reason)
        return chunked_linear_cross_entropy(weight, bias, *problem, soft_cap)
    precision = precision_for_blocks(input) if is_quantized else linear_precision(input, has_fp8=False)
    # In float16, a gradient could underflow before it met its factor.
    is_plain = input.dtype != torch.float16 and not is_gpu(input.device) and not torch.compiler.is_compiling()
    if is_plain and problem.reduction != "none" and is_recorded(layer, {}):
        wanted = [tensor is not None and tensor.requires_grad for tensor in layer]
        return linear_cross_entropy_with_gradients(weight, bias, *problem, float(soft_cap), wanted, precision)[0]
    return linear_cross_entropy(weight, bias, *problem, float(soft_cap), precision)[0]
