"""Runs the output layer for lazy logits. Its weight is an ordinary tensor or a quantised one."""

from typing import Any

import torch
from torch import Tensor

from imbrex._ops.arithmetic import sum_to
from imbrex._ops.linear import linear
from imbrex._ops.linear_gradients import linear_backward
from imbrex._ops.quantized import frozen_linear, frozen_linear_backward
from imbrex._quantize.weight import QuantizedWeight


def snapshot(weight: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Returns a quantised weight that shares the blocks of this one, which never change, or None if it has none."""
    matrix = weight.matrices() if isinstance(weight, QuantizedWeight) else None
    if matrix is None or not matrix.matches(rank=2, is_transposed=False):
        return None
    stored = matrix.stored
    if stored.is_transposed or stored.scales is not None or not stored.blocks.is_cpu:
        return None
    return QuantizedWeight(stored.converted(dtype, stored.blocks.device))


def for_kernels(weight: Tensor) -> Tensor:
    """Returns the blocks of a snapshot, and an ordinary weight as it is."""
    return weight.stored.blocks if isinstance(weight, QuantizedWeight) else weight


def logits_of(input: Tensor, weight: Tensor, bias: Tensor | None, precision: str) -> Tensor:
    if isinstance(weight, QuantizedWeight):
        return frozen_linear(input, weight.stored.blocks, bias, input.dtype, precision)
    return linear(input, weight, bias, precision)  # type: ignore[no-any-return]


def gradients_of(dout: Tensor, input: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
    """Returns the `wanted` gradients: of the input, of the weight and of the bias."""
    (wants_input, wants_weight, wants_bias), features = wanted, input.shape[-1]
    if isinstance(weight, QuantizedWeight):
        blocks = weight.stored.blocks
        dinput = frozen_linear_backward(dout, blocks, features, input.dtype, None, "", "") if wants_input else None
        return dinput, None, sum_to(dout, dout.shape[-1:]) if wants_bias else None
    return linear_backward(
        dout,
        input=input if wants_weight else None,
        weight=weight if wants_input else None,
        wants_bias=wants_bias,
        column_major=False,
        accumulated=None,
        features=features,
        parameter_type=weight.dtype,
        precision="",
    )
