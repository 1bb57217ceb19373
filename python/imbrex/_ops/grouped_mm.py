"""A linear layer for each group of rows, as the experts of a mixture have."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import mismatch, unsupported_option, unsupported_reason
from imbrex._dispatch.operator import PRECISION, operator
from imbrex._dispatch.routes import Result, larger, route
from imbrex._dispatch.run import Run
from imbrex._ops.linear import lies_by_columns
from imbrex._ops.matmul import LEAST_PRODUCT, product_flops
from imbrex._runtime.native import native
from imbrex._runtime.precision import current_precision, without_fp8

NAME = "grouped_mm"
_PRODUCT = "Tensor input, Tensor weight, Tensor offsets"  # weight is [groups, inputs, outputs]


def _groups(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    ends = [0, *offsets.tolist()]
    if ends != sorted(ends):
        raise RuntimeError(f"grouped_mm: offs must not decrease or be negative, but is {ends[1:]}")
    return enumerate(slice(first, end) for first, end in pairwise(ends))


@operator(f"grouped_mm({_PRODUCT}, {PRECISION}) -> Tensor", NAME, flops=product_flops)
def grouped_mm(run: Run, input: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """Rows past the last group give zeros, where stock leaves them unwritten."""
    out = run.empty((input.shape[0], weight.shape[2]))

    def launch() -> None:
        weights = weight.mT.unbind()
        for group, rows in _groups(offsets):
            native.linear(input[rows], weights[group], None, out[rows])
        out[int(offsets[-1]) :].zero_()

    run(launch)
    return out


def _stock_backward(dout: Tensor, input: Tensor, weight: Tensor, offsets: Tensor, wanted: list[bool]) -> Any:
    groups, rest = list(_groups(offsets)), torch.zeros_like(input[int(offsets[-1]) :])
    return (
        torch.cat([*(dout[rows] @ weight[group].T for group, rows in groups), rest]) if wanted[0] else None,
        torch.stack([input[rows].T @ dout[rows] for _, rows in groups]) if wanted[1] else None,
    )


@operator(
    f"grouped_mm_backward(Tensor dout, {_PRODUCT}, bool[2] wanted, {PRECISION}) -> (Tensor?, Tensor?)",
    NAME,
    flops=lambda _, dout, input, *args: sum(args[2]) * product_flops(dout, input),
    stock=_stock_backward,
)
def grouped_mm_backward(
    run: Run, dout: Tensor, input: Tensor, weight: Tensor, offsets: Tensor, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    _, inputs, outputs = weight.shape
    strides = (inputs * outputs, 1, inputs) if lies_by_columns(weight) else None  # or autograd copies it
    dinput = run.empty(input.shape) if wanted[0] else None
    dweight = run.empty(weight.shape, strides, is_gradient=True) if wanted[1] else None

    def launch() -> None:
        weights = weight.mT.unbind()
        for group, rows in _groups(offsets):
            gradients = None if dinput is None else dinput[rows], None if dweight is None else dweight[group].T, None
            native.linear_backward(dout[rows], input[rows], weights[group], native.LinearGradients(*gradients), None)
        if dinput is not None:
            dinput[int(offsets[-1]) :].zero_()

    run(launch)
    return dinput, dweight


@grouped_mm.gradient(lambda ctx, out, *args: ctx.save_for_backward(*args))
def _(ctx: Any, dout: Tensor) -> Any:
    return grouped_mm_backward(dout, *ctx.saved_tensors, list(ctx.needs_input_grad[:2]), ctx.precision)


def _work(input: Tensor, mat2: Tensor, *_: Any, **__: Any) -> int:
    """For one group, since each costs a call."""
    return input.numel() * mat2.shape[-1] // larger(mat2.shape[0], 1)  # type: ignore[no-any-return]


@route(NAME, [compat.grouped_mm] if compat.grouped_mm else [], LEAST_PRODUCT // 2, _work, "gemm")
def try_grouped_mm(input: Tensor, mat2: Tensor, offs: Tensor | None = None, *more: Any, **options: Any) -> Result:
    reason = unsupported_reason(input, mat2, offs, family="gemm")
    if reason := reason or mismatch(input, mat2) or unsupported_option(options):
        return reason
    if not input.is_cpu:
        return "no kernel on a GPU, where reading the offsets would mean waiting"
    if more or offs is None or (input.dim(), mat2.dim(), offs.dtype) != (2, 3, torch.int32):
        return "no kernel but for rows in groups, with a matrix for each"
    if offs.shape != mat2.shape[:1] or input.shape[1] != mat2.shape[1] or mat2.shape[0] == 0:
        return "the sizes do not fit"
    return grouped_mm(input, mat2, offs, without_fp8(current_precision()))
