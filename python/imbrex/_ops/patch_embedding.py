"""Takes over a convolution whose stride equals its kernel, which is a linear layer on an image's patches."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from imbrex._dispatch.eligibility import as_tuple, autocast, mismatch, unsupported_reason
from imbrex._dispatch.operator import operator
from imbrex._dispatch.routes import Result, route
from imbrex._dispatch.run import Run
from imbrex._ops.arithmetic import contiguous
from imbrex._ops.linear import SIGNATURE, backward, linear, save
from imbrex._ops.matmul import product_flops
from imbrex._runtime.linear_precision import linear_precision


@operator(f"patch_linear{SIGNATURE}", "linear", flops=product_flops)
def patch_linear(run: Run, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Runs forward in full precision. Filters cancel most of a smooth patch, which magnifies its pixels' rounding."""
    return linear.function(run.at("highest"), input, weight, bias)  # type: ignore[no-any-return]


patch_linear.gradient(save)(backward)


def _pair(value: Any) -> tuple[Any, ...]:
    values = as_tuple(value)
    return values * 2 if len(values) == 1 else values


def _is_patch_embedding(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> bool:
    unpadded = padding == "valid" or _pair(padding) == (0, 0)
    return unpadded and groups == 1 and _pair(dilation) == (1, 1) and _pair(stride) == tuple(weight.shape[2:])


def _patch_work(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return input.numel() * weight.shape[0]


@route("linear", [F.conv2d], 1 << 16, _patch_work, "gemm", _is_patch_embedding)
def try_patch_embedding(input: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any, **__: Any) -> Result:
    input, weight, bias = autocast(input, weight, bias)
    if reason := unsupported_reason(input, weight, bias, family="gemm") or mismatch(input, weight, bias):
        return reason
    height, width = weight.shape[2:]
    if input.dim() != 4 or input.shape[1] != weight.shape[1] or input.shape[2] < height or input.shape[3] < width:
        return "the input is not a batch of images that fit the kernel"
    patches = input.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
    rows = contiguous(patches).flatten(3)
    images = patch_linear(rows, weight.flatten(1), bias, linear_precision(input, has_fp8=False)).permute(0, 3, 1, 2)
    channels_last = any(t.shape[1] > 1 and t.stride(1) < t.stride(3) for t in (input, weight))
    return images if channels_last else contiguous(images)
