"""Runs the 4-bit layers of bitsandbytes on imbrex's kernels, which read their codes and scales where they lie.

`Linear4bit.forward` is wrapped, since what it calls is too late: on some CPUs it first repacks the weight for a kernel
of its own. The wrapper leaves every layer alone that `optimize` has not marked.
"""

from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import FLOATS, autocast_type
from imbrex._eager.mode import is_exporting
from imbrex._eager.options import KEY
from imbrex._ops.quantized import linear_in_type, nested_scales, why_blocks_are_unread
from imbrex._ops.quantized_format import BLOCK_SIZE, FP4, NF4, PAIRED_BLOCK_BYTES
from imbrex._runtime.counters import record_fallback
from imbrex._runtime.native import IS_OFF, PARAMETER_TYPES, add_parameter_type

_BLOCK_SIZES = [BLOCK_SIZE << doublings for doublings in range(8)]
_NESTED_BLOCK_SIZE = 256
_REPACKED_ROWS = 32


def _is_repacked(weight: Any) -> bool:
    return bool(getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False))


def _undo_repacking(weight: Any) -> None:
    """Puts a weight that bitsandbytes has repacked for inference back in the usual order. No value changes.

    A repacked band of 32 rows has 32 bytes for each pair of inputs. Byte `2 r + i` has input `i` of row `r` in its
    lower half, and that of row `r + 16` in its upper. The scales are transposed, rounded to bfloat16 and no longer
    nested. bitsandbytes' own inverse would round them again.
    """
    state = weight.quant_state
    outputs, inputs = state.shape
    with torch.inference_mode(False), compat.without_overrides():
        first, second = weight.data.view(outputs // _REPACKED_ROWS, inputs // 2, _REPACKED_ROWS // 2, 2).unbind(-1)
        pairs = torch.cat([(first << 4) | (second & 15), (first & 240) | (second >> 4)], -1)
        codes = pairs.mT.reshape(-1).view(getattr(state, "original_storage_type", None) or torch.uint8)
        weight.data, state.absmax = codes.view(-1, 1), state.absmax.T.float().flatten()
    state.dtype, state.state2, state.offset, state.packing_format_for_cpu = state.original_dtype, None, None, False


_undo_repacking_untraced = compat.outside_dynamo(_undo_repacking)


def undo_repacking(model: nn.Module) -> None:
    """Prepares a model that has done inference on bitsandbytes' kernels. A trace could not do that as it goes."""
    for weight in model.parameters():
        if type(weight) is not nn.Parameter and _is_repacked(weight):
            _undo_repacking(weight)


def _why_unread(weight: Any, input: Tensor) -> str:
    """Returns why the kernels cannot read this weight, or "" if they can."""
    state = getattr(weight, "quant_state", None)
    if state is None or type(weight) not in PARAMETER_TYPES or weight.requires_grad or not weight.is_cpu:
        return "bitsandbytes' weight is not quantised, frozen and on the CPU"
    if len(state.shape) != 2 or input.dim() == 0 or input.shape[-1] != state.shape[1]:
        return "the sizes do not fit"
    if state.shape[1] % BLOCK_SIZE:
        return f"no kernel for bitsandbytes' weights whose inputs are no multiple of {BLOCK_SIZE}"
    elements = state.shape[0] * state.shape[1]
    is_known = state.quant_type in (NF4, FP4) and state.blocksize in _BLOCK_SIZES
    is_known = is_known and (not state.nested or state.state2.blocksize == _NESTED_BLOCK_SIZE)
    is_whole = 2 * weight.numel() * weight.element_size() == elements and weight.is_contiguous()
    is_whole = is_whole and state.absmax.shape == (-(-elements // state.blocksize),)
    return "" if is_known and is_whole else "no kernel for this layout of bitsandbytes' weight"


def _blocks_and_scales(weight: Any) -> tuple[Tensor, Tensor]:
    state = weight.quant_state
    codes = weight if weight.dtype == torch.uint8 else weight.view(-1).view(torch.uint8)
    blocks = codes.view(state.shape[0], state.shape[1] // BLOCK_SIZE, PAIRED_BLOCK_BYTES)
    if not state.nested:
        return blocks, state.absmax.float()
    of_scales = state.state2
    return blocks, nested_scales(state.absmax, of_scales.code.float(), of_scales.absmax.float(), state.offset.float())


def _try_layer(layer: Any, input: Tensor) -> Tensor | str:
    """Returns the layer's result, which has the input's type as in bitsandbytes, or else why there is no kernel."""
    weight, bias, compute_type = layer.weight, layer.bias, layer.compute_dtype
    if compute_type is not None and compute_type not in FLOATS:
        return f"no kernel for {compute_type}"
    with compat.without_overrides():  # The weight's class would take each question in Python.
        if reason := why_blocks_are_unread(input, bias):
            return reason
        if _is_repacked(weight):
            _undo_repacking_untraced(weight)
        if reason := _why_unread(weight, input):
            return reason
        blocks, scales = _blocks_and_scales(weight)
    # The kernels widen an input by themselves. A narrower one lets them multiply at its precision, as autocast does.
    is_narrowed = (
        compute_type is not None and compute_type.itemsize < input.dtype.itemsize and autocast_type(input) is None
    )
    narrowed = input.to(compute_type) if is_narrowed else input
    return linear_in_type(narrowed, blocks, bias, input.dtype, scales, weight.quant_state.quant_type)


def connect(modules: ModuleType) -> None:
    """Is given `bitsandbytes.nn.modules`."""
    if IS_OFF:
        return
    own_forward = modules.Linear4bit.forward

    @wraps(own_forward)
    def forward(self: Any, x: Tensor) -> Any:
        if hasattr(self, KEY) and not is_exporting():
            if not isinstance(result := _try_layer(self, x), str):
                return result
            record_fallback("linear", result)
        return own_forward(self, x)

    add_parameter_type(modules.Params4bit)
    modules.Linear4bit.forward = forward
