"""Makes a layer quantised by giving it a subclass of its own class, so libraries know it and its `forward` runs.

A linear layer or an embedding has one quantised parameter, `weight`, and a module of experts has one for each stack.
The parameter holds the values. The subclass adds the entries of the `state_dict` and a form that Dynamo can trace. It
does nothing while another tensor stands in for the parameter, as under `torch.func.functional_call`.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from imbrex import _torch_compat as compat
from imbrex._ops.quantized import quantized_linear
from imbrex._ops.quantized_format import bits_of
from imbrex._quantize.entries import BLOCKS, PLACEHOLDER, PLACEHOLDER_SHAPE, SUFFIXES, entries_of, storage_from
from imbrex._quantize.rounding import is_finite, rounded
from imbrex._quantize.storage import QuantizedStorage
from imbrex._quantize.weight import UNFROZEN, QuantizedWeight, quantized_parameter


class Quantized(nn.Module):
    own_class: Any
    quantized_names: tuple[str, ...]  # These parameters were quantised. Some may have been widened since.
    # The layers that were quantised together share it. Once it `has_widened`, all are saved at full width.
    quantized_group: SimpleNamespace

    def quantized_storage(self, name: str = "weight") -> QuantizedStorage | None:
        """Returns a weight's blocks, or None if the weight is at full width."""
        weight = compat.parameters_of(self).get(name)
        if type(weight) is not QuantizedWeight or weight.successor is not None or weight.stored.values is not None:
            return None
        return weight.stored

    def quantized_storages(self) -> dict[str, QuantizedStorage]:
        return {name: stored for name in self.quantized_names if (stored := self.quantized_storage(name)) is not None}

    def storages_to_save(self) -> dict[str, QuantizedStorage]:
        """Returns the weights that are saved as blocks.

        Transformers reads MXFP4 without us, so that outlasts a merge elsewhere. It reads only whole modules of it.
        """
        storages = self.quantized_storages()
        if not self.quantized_group.has_widened:
            return storages
        in_mxfp4 = {name: stored for name, stored in storages.items() if stored.scales is not None}
        return in_mxfp4 if len(in_mxfp4) == len(self.quantized_names) else {}

    def widen(self) -> None:
        """Makes it an ordinary layer again, with the rounded weights."""
        for stored in self.quantized_storages().values():
            stored.layers.add(self)
            stored.widen()

    def follow_weights(self) -> None:
        """Takes the ordinary successors of the weights that have been widened."""
        parameters, has_widened = compat.parameters_of(self), False
        for name in self.quantized_names:
            if isinstance(weight := parameters.get(name), QuantizedWeight) and self.quantized_storage(name) is None:
                parameters[name] = weight if weight.successor is None else weight.successor
                has_widened = True
        if has_widened:
            self._note_widening()

    def _note_widening(self) -> None:
        """Tells the group, and becomes an ordinary layer once no quantised weight is left."""
        if not self.quantized_group.has_widened:
            warnings.warn("imbrex: a quantised layer that is written to gets a full-width weight again", stacklevel=2)
        self.quantized_group.has_widened = True
        is_ours = type(self) is _class_for(self.own_class, self.quantized_names)  # Another library may subclass it.
        if is_ours and not self.quantized_storages():
            del self.quantized_group
            self.__class__ = self.own_class

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.quantized_names:
            return super().__setattr__(name, value)
        parameters = compat.parameters_of(self)
        if name in parameters or isinstance(value, nn.Parameter):
            super().__setattr__(name, value)
        else:  # Pruning has moved the parameter to another name, and now sets a plain attribute.
            for other, moved in parameters.items():
                if isinstance(moved, QuantizedWeight) and other not in self.quantized_names:
                    moved.stored.widen()
            vars(self)[name] = value
        if (stored := self.quantized_storage(name)) is None:
            self._note_widening()
        else:
            stored.layers.add(self)

    def __delattr__(self, name: str) -> None:
        """Widens a matrix that is taken out of the layer, as pruning and parametrisations do.

        A stack stays as it is, since LoRA on experts takes it out and puts it back in every forward pass.
        """
        if (stored := self.quantized_storage(name)) is not None and len(stored.shape) == 2:
            stored.layers.add(self)
            stored.widen()
        nn.Module.__delattr__(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpickled, (self.own_class, self.quantized_names), self.__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for stored in self.quantized_storages().values():
            stored.layers.add(self)

    def extra_repr(self) -> str:
        kinds = {stored.format or f"bits={bits_of(stored.blocks)}" for stored in self.quantized_storages().values()}
        return ", ".join(filter(None, [super().extra_repr(), *sorted(kinds)]))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Casts and moves the weights without widening them."""
        parameters = compat.parameters_of(self)
        weights = {name: _applied(fn, parameters[name]) for name in self.quantized_storages()}
        parameters.update(dict.fromkeys(weights))
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            for name, weight in weights.items():
                setattr(self, name, weight)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        as_blocks = self.storages_to_save()
        for name in self.quantized_names:
            if not isinstance(weight := destination.get(prefix + name), QuantizedWeight):
                continue
            if (entries := _entries_of_twin(weight.stored, destination)) is None:
                entries = entries_of(as_blocks[name]) if name in as_blocks else {PLACEHOLDER: _full_width(weight)}
            if len(weight.stored.layers) > 1:
                weight.stored.last_saved = {suffix: weakref.ref(entry) for suffix, entry in entries.items()}
            destination.update({prefix + name + suffix: entry for suffix, entry in entries.items()})

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        missing, errors, parameters = rest[2], rest[4], compat.parameters_of(self)
        for name, stored in self.quantized_storages().items():
            entries = {suffix: state.pop(key) for suffix in SUFFIXES if (key := prefix + name + suffix) in state}
            try:
                if entries.keys() - {PLACEHOLDER}:
                    self._load_blocks(name, storage_from(entries, stored.dtype, stored.is_transposed))
                elif entries and entries[PLACEHOLDER].shape != PLACEHOLDER_SHAPE:
                    self._load_weight(name, entries[PLACEHOLDER])
                else:
                    missing.append(prefix + name + BLOCKS)
            except ValueError as error:
                errors.append(f"{prefix}{name}: {error}")
        own = {name: parameters[name] for name in self.quantized_storages()}
        parameters.update(dict.fromkeys(own))  # Stock loads the other parameters.
        try:
            super()._load_from_state_dict(state, prefix, *rest)
        finally:
            parameters.update(own)

    def _load_weight(self, name: str, weight: Tensor) -> None:
        """Rounds a full-width weight. One that was rounded before is taken as it is."""
        stored = self.quantized_storages()[name]
        if weight.shape != stored.shape or not is_finite(weight):
            raise ValueError(f"it must be finite and of shape {list(stored.shape)}, but has {list(weight.shape)}")
        weight = weight.values_or_copy() if isinstance(weight, QuantizedWeight) else weight
        if not stored.take_if_exact(weight):
            self._load_blocks(name, rounded(weight.cpu().float(), bits_of(stored.blocks), stored.is_transposed))

    def _load_blocks(self, name: str, source: QuantizedStorage) -> None:
        stored = self.quantized_storages()[name]
        if (source.shape, source.is_transposed) != (stored.shape, stored.is_transposed):
            found, wanted = ([*each.blocks.shape[:-2], each.columns] for each in (source, stored))
            raise ValueError(f"it has {found} outputs and inputs, but the layer has {wanted}, or has them swapped")
        if stored.blocks.is_meta:
            setattr(self, name, quantized_parameter(*source.mapped(Tensor.clone, stored.dtype).arguments()))
        else:
            stored.take(source)


def _applied(fn: Callable[[Tensor], Tensor], weight: Any) -> nn.Parameter:
    """Returns a quantised parameter after the cast or the move that `fn` does. An empty tensor shows which that is."""
    stored = weight.stored
    like = fn(stored.blocks.new_empty(1, dtype=stored.dtype))
    if stored.blocks.is_meta or like.is_meta:
        return quantized_parameter(*stored.mapped(lambda part: fn(part).to(torch.uint8), like.dtype).arguments())
    if like.device != stored.blocks.device:
        return quantized_parameter(*stored.converted(like.dtype, like.device).arguments())
    if like.dtype != stored.dtype:
        weight.data = QuantizedWeight(stored.converted(like.dtype, like.device))
    elif like.is_cpu and like.is_shared():
        weight.share_memory_()
    return weight  # type: ignore[no-any-return]


def _full_width(weight: QuantizedWeight) -> Tensor:
    return weight.stored.full_width_copy() if weight.has_blocks() else weight.values_or_copy().clone()


def _entries_of_twin(stored: QuantizedStorage, destination: dict[str, Any]) -> dict[str, Tensor] | None:
    """Returns the entries that a tied layer has already put in this `state_dict`.

    Both layers must give the very same tensors, since that is how Transformers knows to save a tied weight once.
    """
    entries = {suffix: reference() for suffix, reference in stored.last_saved.items()}
    is_here = entries and any(entry is entries[PLACEHOLDER] for entry in destination.values())
    return entries if is_here and all(entry is not None for entry in entries.values()) else None  # type: ignore[return-value]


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


def _parameter_property(name: str) -> property:
    """Returns the property for a quantised parameter. While Dynamo traces, it widens the blocks in the graph."""

    def get(self: Quantized) -> Tensor:
        parameters = compat.parameters_of(self)
        if name not in parameters:
            raise AttributeError(name)
        weight: Tensor = parameters[name]
        if not is_dynamo_compiling() or (stored := self.quantized_storage(name)) is None:
            return weight
        if weight.requires_grad:
            raise RuntimeError(UNFROZEN)
        return stored.widened()

    return property(get)


@cache
def _class_for(own_class: Any, names: tuple[str, ...]) -> type[Quantized]:
    mixin = _QuantizedLinear if own_class.forward is nn.Linear.forward else Quantized
    members = {"own_class": own_class, "quantized_names": names} | {name: _parameter_property(name) for name in names}
    return type(own_class.__name__, (mixin, own_class), members)


def _unpickled(own_class: Any, names: tuple[str, ...] = ("weight",)) -> Quantized:
    """Makes an empty layer. Pickles name this function."""
    return object.__new__(_class_for(own_class, names))


def quantized_layers(model: nn.Module) -> list[Quantized]:
    return [part for part in model.modules() if isinstance(part, Quantized) and part.quantized_storages()]


def adopt(modules: Iterable[Any]) -> None:
    """Makes quantised layers of the modules that have been given a quantised weight, and one group of them all."""
    group = SimpleNamespace(has_widened=False)
    for module in modules:
        parameters = compat.parameters_of(module)
        if not (weights := {name: each for name, each in parameters.items() if isinstance(each, QuantizedWeight)}):
            continue
        if not weights.keys() <= {*getattr(module, "quantized_names", ())}:
            module.__class__ = _class_for(getattr(module, "own_class", module.__class__), tuple(sorted(weights)))
        module.quantized_group = group
        for weight in weights.values():
            weight.stored.layers.add(module)
        module.follow_weights()
