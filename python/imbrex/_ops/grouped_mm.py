"""Applies a linear layer to each group of rows, as the experts of a mixture have."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import mismatch, unsupported_option, unsupported_reason
from imbrex._dispatch.operator import PRECISION, Gradients, operator
from imbrex._dispatch.routes import Result, route
from imbrex._dispatch.run import Run
from imbrex._ops.linear_gradients import is_column_major
from imbrex._ops.matmul import LEAST_PRODUCT, product_flops
from imbrex._runtime.precision import current_precision, without_fp8

NAME = "grouped_mm"
_PRODUCT = "Tensor input, Tensor weight, Tensor offsets"  # The weight is [groups, inputs, outputs].


def groups_of(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    """Gives each group's number and its rows."""
    ends = [0, *offsets.tolist()]
    if ends != sorted(ends):
        raise RuntimeError(f"grouped_mm: offs must not decrease or be negative, but is {ends[1:]}")
    return enumerate(slice(first, end) for first, end in pairwise(ends))


@operator(f"grouped_mm({_PRODUCT}, {PRECISION}) -> Tensor", NAME, flops=product_flops)
def grouped_mm(run: Run, input: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """Rows past the last group give zeros, where stock leaves them unwritten."""
    out = run.empty((input.shape[0], weight.shape[2]))
    run("grouped_mm", input=input, weight=weight, offsets=offsets, out=out)
    return out


def _stock_backward(dout: Tensor, input: Tensor, weight: Tensor, offsets: Tensor, wanted: list[bool]) -> Any:
    wants_input, wants_weight = wanted
    groups, rest = list(groups_of(offsets)), torch.zeros_like(input[int(offsets[-1]) :])
    return (
        torch.cat([*(dout[rows] @ weight[group].T for group, rows in groups), rest]) if wants_input else None,
        torch.stack([input[rows].T @ dout[rows] for _, rows in groups]) if wants_weight else None,
    )


@operator(
    f"grouped_mm_backward(Tensor dout, {_PRODUCT}, bool[2] wanted, {PRECISION}) -> (Tensor?, Tensor?)",
    NAME,
    flops=lambda dout, input, wanted: sum(wanted) * product_flops(dout, input),
    stock=_stock_backward,
    can_be_planned=False,
)
def grouped_mm_backward(
    run: Run, dout: Tensor, input: Tensor, weight: Tensor, offsets: Tensor, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    (_, inputs, outputs), (wants_input, wants_weight) = weight.shape, wanted
    strides = (inputs * outputs, 1, inputs) if is_column_major(weight) else None  # Autograd copies any other layout.
    dinput = run.empty(input.shape) if wants_input else None
    dweight = run.empty(weight.shape, strides, is_gradient=True) if wants_weight else None
    if run.has_data:
        weights = weight.mT.unbind()
        for group, rows in groups_of(offsets):
            run(
                "linear_backward",
                dout=dout[rows],
                input=input[rows],
                weight=weights[group],
                dinput=None if dinput is None else dinput[rows],
                dweight=None if dweight is None else dweight[group].T,
            )
        if dinput is not None:
            dinput[int(offsets[-1]) :].zero_()
    return dinput, dweight


@grouped_mm.gradient(lambda ctx, input, weight, offsets: ctx.save_for_backward(input, weight, offsets))
def _(ctx: Any, dout: Tensor) -> Gradients:
    (input, weight, offsets), wanted = ctx.saved_tensors, [ctx.needs.input, ctx.needs.weight]
    dinput, dweight = grouped_mm_backward(dout, input, weight, offsets, wanted, ctx.precision)
    return {"input": dinput, "weight": dweight}


def _work(input: Tensor, mat2: Tensor, *_: Any, **__: Any) -> int:
    """Counts the multiply-adds, and some more for each group, since stock makes a call even for an empty one."""
    return input.numel() * mat2.shape[-1] + mat2.shape[0] * (1 << 15)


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
