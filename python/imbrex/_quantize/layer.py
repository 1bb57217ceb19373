"""A quantised layer. It gets a subclass of its own class, so libraries still know it, and its `forward` still runs."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from imbrex import _torch_compat as compat
from imbrex._eager.quantized_weight import QuantizedWeight
from imbrex._ops.quantized import BLOCK_BYTES, quantized_linear, to_blocks, widened_weight
from imbrex._runtime.native import native

FORMAT = 1  # of the entries in a `state_dict`


@dataclass
class Group:
    """The layers that were quantised together."""

    has_widened: bool = False  # as by a merge, after which the model is saved as an ordinary one


@dataclass
class Stored:
    """Not buffers, which DDP would broadcast at every step."""

    blocks: Tensor
    columns: int
    bits: int
    dtype: torch.dtype  # that the weight would have
    is_transposed: bool  # the layer's weight is [inputs, outputs]
    group: Group

    def widened(self) -> Tensor:
        weight = widened_weight(self.blocks, self.columns, self.dtype)
        return (weight.T if self.is_transposed else weight).clone(memory_format=torch.contiguous_format)

    def description(self) -> list[int]:
        return [FORMAT, self.bits, len(self.blocks), self.columns]


class Quantized(nn.Module):
    quantized: Stored
    own_class: type[nn.Module]
    weight_stub: nn.Parameter  # empty. It shows if somebody unfreezes the layer's parameters

    def _check_is_frozen(self) -> None:
        if self.weight_stub.requires_grad:
            raise RuntimeError(
                "A layer was unfrozen after imbrex.quantize, as by modules_to_save, but its weight cannot be trained."
                " Choose what is trained first, and quantise afterwards."
            )

    @property
    def weight(self) -> Tensor:
        self._check_is_frozen()
        if not is_dynamo_compiling():
            return QuantizedWeight.of(self)
        weight = widened_weight(self.quantized.blocks, self.quantized.columns, self.quantized.dtype)
        return weight.t() if self.quantized.is_transposed else weight

    def widen(self) -> None:
        """Makes it an ordinary layer again, with the rounded weight."""
        stored = vars(self).pop("quantized")
        if not stored.group.has_widened:
            warnings.warn("imbrex: a quantised layer that is written to gets a full-width weight again", stacklevel=2)
        stored.group.has_widened = True
        del self.weight_stub
        self.__class__ = self.own_class  # type: ignore[assignment]
        self.register_parameter("weight", nn.Parameter(stored.widened(), requires_grad=False))
        compat.move_first(self, "weight")

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            return super().__setattr__(name, value)
        if not (isinstance(value, QuantizedWeight) and value.layer is self):
            self.widen()
            setattr(self, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpickled, (self.own_class,), self.__getstate__()  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.quantized.bits}".removeprefix(", ")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        stored = self.quantized
        like = fn(stored.blocks.new_empty(0, dtype=stored.dtype))
        stored.blocks, stored.dtype = stored.blocks.to(like.device), like.dtype
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.quantized.group.has_widened:
            destination[f"{prefix}weight"] = self.quantized.widened()
        else:
            destination[f"{prefix}weight_blocks"] = self.quantized.blocks
            destination[f"{prefix}weight_format"] = torch.tensor(self.quantized.description(), device="cpu")
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}weight_stub"]

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        missing, errors = rest[2], rest[4]
        weight, blocks, description = (state.pop(f"{prefix}weight{end}", None) for end in ("", "_blocks", "_format"))
        try:
            if blocks is not None and description is not None:
                self._load_blocks(blocks, description.tolist())
            elif weight is not None:
                self._load_weight(weight)
            else:
                missing.append(f"{prefix}weight_{'blocks' if blocks is None else 'format'}")
        except ValueError as error:
            errors.append(f"{prefix}weight: {error}")
        super()._load_from_state_dict(state | {f"{prefix}weight_stub": self.weight_stub}, prefix, *rest)

    def _load_blocks(self, blocks: Tensor, description: list[int]) -> None:
        stored = self.quantized
        if description[:1] != [FORMAT]:
            raise ValueError(f"it is in quantised format {description[:1]}, and this imbrex reads {FORMAT}. Upgrade it")
        if description[2:] != stored.description()[2:]:
            raise ValueError(
                f"it has {description[2:]} outputs and inputs, but the layer has {stored.description()[2:]}"
            )
        if blocks.dtype != torch.uint8 or blocks.shape != (*stored.blocks.shape[:2], BLOCK_BYTES.get(description[1])):
            raise ValueError(
                f"its blocks are damaged: {blocks.dtype} of {list(blocks.shape)}, for {description[1]} bits"
            )
        stored.bits = description[1]
        stored.blocks = blocks.to(stored.blocks.device, memory_format=torch.contiguous_format, copy=True)

    def _load_weight(self, weight: Tensor) -> None:
        stored = self.quantized
        if weight.shape != self.weight.shape or not is_finite(weight):
            raise ValueError(f"it must be finite and of shape {list(self.weight.shape)}, but has {list(weight.shape)}")
        stored.blocks = _blocks_of(weight.cpu().float(), stored.bits, stored.is_transposed).to(stored.blocks.device)


class _QuantizedLinear(Quantized):
    bias: Tensor | None

    def forward(self, input: Tensor) -> Any:
        """A short cut for decoding, and for other compilers. Our own rules and modes look for stock's call."""
        if (
            compat.is_tracing_for_imbrex()
            if is_dynamo_compiling()
            else compat.mode_count() or type(input) is not Tensor
        ):
            return super().forward(input)
        self._check_is_frozen()
        return quantized_linear(input, self.quantized.blocks, self.quantized.columns, self.bias)


@cache
def _class_for(own_class: Any) -> type[Quantized]:
    mixin = _QuantizedLinear if own_class.forward is nn.Linear.forward else Quantized
    return type(own_class.__name__, (mixin, own_class), {"own_class": own_class})


def _unpickled(own_class: Any) -> Quantized:
    return object.__new__(_class_for(own_class))


def is_finite(weight: Tensor) -> bool:
    return weight.numel() == 0 or bool(torch.stack(weight.detach().aminmax()).isfinite().all())


def _blocks_of(weight: Tensor, bits: int, is_transposed: bool) -> Tensor:
    return to_blocks(weight.T if is_transposed else weight, bits)


def quantize_layer(layer: Any, bits: int, is_transposed: bool, group: Group) -> None:
    weight = layer.weight
    columns = weight.shape[0 if is_transposed else 1]
    stored = Stored(_blocks_of(weight, bits, is_transposed), columns, bits, weight.dtype, is_transposed, group)
    if not weight.untyped_storage().resizable():  # as when it is part of a mapped checkpoint, which stays mapped
        native.page_out(weight.data_ptr(), weight.nbytes)
    del layer.weight
    layer.weight_stub = nn.Parameter(weight.new_empty(0), requires_grad=False)
    layer.quantized, layer.__class__ = stored, _class_for(layer.__class__)
