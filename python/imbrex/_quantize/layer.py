"""Makes a layer quantised by giving it a subclass of its own class, so libraries know it and its `forward` runs.

The parameter holds the values. The subclass adds the entries of the `state_dict` and a form that Dynamo can trace. It
does nothing while another tensor stands in for the parameter, as under `torch.func.functional_call`.
"""

import warnings
from collections.abc import Callable, Iterable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from imbrex import _torch_compat as compat
from imbrex._ops.quantized import quantized_linear, widened_weight
from imbrex._ops.quantized_format import bits_of, to_blocks
from imbrex._quantize.entries import BLOCKS, DESCRIPTION, PLACEHOLDER_SHAPE, check_entries, entries_of
from imbrex._quantize.storage import QuantizedStorage
from imbrex._quantize.weight import UNFROZEN, QuantizedWeight, quantized_parameter
from imbrex._runtime.native import native


class Quantized(nn.Module):
    own_class: Any
    # The layers that were quantised together share it. Once it `has_widened`, all are saved at full width.
    quantized_group: SimpleNamespace

    def quantized_storage(self) -> QuantizedStorage | None:
        """Returns the weight's blocks, or None if the weight is at full width."""
        weight = compat.parameters_of(self).get("weight")
        if type(weight) is not QuantizedWeight or weight.successor is not None or weight.stored.values is not None:
            return None
        return weight.stored

    @property
    def weight(self) -> Tensor:
        parameters = compat.parameters_of(self)
        if "weight" not in parameters:
            raise AttributeError("weight")
        weight: Tensor = parameters["weight"]
        if not is_dynamo_compiling() or (stored := self.quantized_storage()) is None:
            return weight
        if weight.requires_grad:
            raise RuntimeError(UNFROZEN)
        widened = widened_weight(stored.blocks, stored.columns, stored.dtype)
        return widened.t() if stored.is_transposed else widened

    def widen(self) -> None:
        """Makes it an ordinary layer again, with the rounded weight."""
        if (stored := self.quantized_storage()) is not None:
            stored.layers.add(self)
            stored.widen()

    def follow_weight(self) -> None:
        """Makes it an ordinary layer if its weight has been widened."""
        parameters = compat.parameters_of(self)
        if not isinstance(weight := parameters.get("weight"), QuantizedWeight) or self.quantized_storage() is not None:
            return
        parameters["weight"] = weight if weight.successor is None else weight.successor
        self._become_ordinary()

    def _become_ordinary(self) -> None:
        if not self.quantized_group.has_widened:
            warnings.warn("imbrex: a quantised layer that is written to gets a full-width weight again", stacklevel=2)
        self.quantized_group.has_widened = True
        if type(self) is _class_for(self.own_class):  # Another library may have added a subclass of its own.
            del self.quantized_group
            self.__class__ = self.own_class

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            return super().__setattr__(name, value)
        parameters = compat.parameters_of(self)
        if "weight" in parameters or isinstance(value, nn.Parameter):
            super().__setattr__(name, value)
        else:  # Pruning has moved the parameter to another name, and now sets a plain attribute.
            for moved in parameters.values():
                if isinstance(moved, QuantizedWeight):
                    moved.stored.widen()
            vars(self)[name] = value
        if (stored := self.quantized_storage()) is None:
            self._become_ordinary()
        else:
            stored.layers.add(self)

    def __delattr__(self, name: str) -> None:
        """Widens a weight that is taken out of the layer, as pruning and parametrisations do."""
        if name == "weight":
            self.widen()
        nn.Module.__delattr__(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpickled, (self.own_class,), self.__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if (stored := self.quantized_storage()) is not None:
            stored.layers.add(self)

    def extra_repr(self) -> str:
        own, stored = super().extra_repr(), self.quantized_storage()
        return own if stored is None else f"{own}, bits={bits_of(stored.blocks)}".removeprefix(", ")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Casts and moves the weight without widening it. An empty tensor shows what `fn` does."""
        if (stored := self.quantized_storage()) is None:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        parameters, like = compat.parameters_of(self), fn(stored.blocks.new_empty(1, dtype=stored.dtype))
        weight = parameters["weight"]
        if stored.blocks.is_meta or like.is_meta:
            blocks = fn(stored.blocks).to(torch.uint8)
            weight = quantized_parameter(blocks, stored.columns, like.dtype, stored.is_transposed)
        elif like.device != stored.blocks.device:
            weight = quantized_parameter(
                stored.blocks.to(like.device), stored.columns, like.dtype, stored.is_transposed
            )
        elif like.dtype != stored.dtype:
            weight.data = QuantizedWeight(stored.converted(like.dtype, like.device))
        elif like.is_cpu and like.is_shared():
            weight.share_memory_()
        parameters["weight"] = None
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self.weight = weight  # type: ignore[misc]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not isinstance(weight := destination.get(f"{prefix}weight"), QuantizedWeight):
            return
        if (stored := self.quantized_storage()) is None or self.quantized_group.has_widened:
            destination[f"{prefix}weight"] = weight.values_or_copy().clone()
        else:
            destination.update({prefix + name: entry for name, entry in entries_of(stored).items()})

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if (stored := self.quantized_storage()) is None:
            return super()._load_from_state_dict(state, prefix, *rest)
        missing, errors, parameters = rest[2], rest[4], compat.parameters_of(self)
        weight, blocks, description = (state.pop(prefix + name, None) for name in ("weight", BLOCKS, DESCRIPTION))
        try:
            if blocks is not None and description is not None:
                self._load_blocks(stored, blocks, description)
            elif weight is not None and weight.shape != PLACEHOLDER_SHAPE:
                self._load_weight(stored, weight)
            else:
                missing.append(prefix + (BLOCKS if blocks is None else DESCRIPTION))
        except ValueError as error:
            errors.append(f"{prefix}weight: {error}")
        own, parameters["weight"] = parameters["weight"], None  # Stock loads the other parameters.
        try:
            super()._load_from_state_dict(state, prefix, *rest)
        finally:
            parameters["weight"] = own

    def _load_blocks(self, stored: QuantizedStorage, blocks: Tensor, description: Tensor) -> None:
        check_entries(blocks, description, outputs=len(stored.blocks), inputs=stored.columns)
        self._set_blocks(stored, blocks)

    def _load_weight(self, stored: QuantizedStorage, weight: Tensor) -> None:
        """Rounds a full-width weight. One that was rounded before is taken as it is."""
        if weight.shape != stored.shape or not is_finite(weight):
            raise ValueError(f"it must be finite and of shape {list(stored.shape)}, but has {list(weight.shape)}")
        weight = weight.values_or_copy() if isinstance(weight, QuantizedWeight) else weight
        if not stored.take_if_exact(weight):
            weight = weight.cpu().float()
            self._set_blocks(stored, to_blocks(weight.T if stored.is_transposed else weight, bits_of(stored.blocks)))

    def _set_blocks(self, stored: QuantizedStorage, blocks: Tensor) -> None:
        device = blocks.device if stored.blocks.is_meta else stored.blocks.device
        with torch.inference_mode(False):
            blocks = blocks.to(device, memory_format=torch.contiguous_format, copy=True)
        if stored.blocks.is_meta:
            self.weight = quantized_parameter(blocks, stored.columns, stored.dtype, stored.is_transposed)  # type: ignore[misc]
        else:
            stored.blocks = blocks


class _QuantizedLinear(Quantized):
    bias: Tensor | None

    def forward(self, input: Tensor) -> Any:
        """Takes a short cut for decoding, and for other compilers. Our own rules and modes look for stock's call."""
        if is_dynamo_compiling():
            is_watched = compat.is_tracing_for_imbrex()
        else:
            is_watched = compat.mode_count() > 0 or type(input) is not Tensor
        if is_watched or (stored := self.quantized_storage()) is None or stored.is_transposed:
            return super().forward(input)
        if torch.is_grad_enabled() and compat.parameters_of(self)["weight"].requires_grad:
            raise RuntimeError(UNFROZEN)
        return quantized_linear(input, stored.blocks, stored.columns, self.bias)


@cache
def _class_for(own_class: Any) -> type[Quantized]:
    mixin = _QuantizedLinear if own_class.forward is nn.Linear.forward else Quantized
    return type(own_class.__name__, (mixin, own_class), {"own_class": own_class})


def _unpickled(own_class: Any) -> Quantized:
    """Makes an empty layer. Pickles name this function."""
    return object.__new__(_class_for(own_class))


def is_finite(weight: Tensor) -> bool:
    return weight.numel() == 0 or bool(torch.stack(weight.detach().aminmax()).isfinite().all())


def is_transposed(layer: nn.Module) -> bool:
    """Says whether a linear layer has its weight as [inputs, outputs], as GPT-2's do."""
    return not isinstance(layer, nn.Linear)


def rounded_parameter(weight: Tensor, bits: int, is_transposed: bool) -> nn.Parameter:
    matrix = weight.T if is_transposed else weight
    blocks = to_blocks(matrix.cpu(), bits).to(weight.device)
    # The weight may be part of a mapped checkpoint, whose pages would stay in memory.
    if weight.is_cpu and not weight.untyped_storage().resizable():
        native.page_out(weight.data_ptr(), weight.nbytes)
    return quantized_parameter(blocks, matrix.shape[1], weight.dtype, is_transposed)


def quantized_layers(model: nn.Module) -> list[Quantized]:
    return [part for part in model.modules() if isinstance(part, Quantized) and part.quantized_storage() is not None]


def adopt(modules: Iterable[Any]) -> None:
    """Makes quantised layers of the modules that have been given a quantised weight, and one group of them all."""
    group = SimpleNamespace(has_widened=False)
    for module in modules:
        if isinstance(weight := compat.parameters_of(module).get("weight"), QuantizedWeight):
            if not isinstance(module, Quantized):
                module.__class__ = _class_for(module.__class__)
            module.quantized_group = group
            weight.stored.layers.add(module)
            module.follow_weight()
