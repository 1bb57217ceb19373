"""What a quantised layer gives as its `weight`: a tensor of the old shape and type, which holds no values.

Products with it read the blocks. Any other use gets a widened copy, and a write widens the layer for good.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._ops.quantized import quantized_linear, widened_weight
from imbrex._runtime.calls import DESCRIBING

_FREEZING = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
_DETACHING = {Tensor.data.__get__, Tensor.detach}  # type: ignore[attr-defined]
_TRANSPOSING = {Tensor.t, torch.t, Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]
_MATMUL = {torch.matmul, Tensor.matmul, Tensor.__matmul__}


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    name = getattr(func, "__name__", "")
    is_in_place = name in ("__set__", "__setitem__") or (name.endswith("_") and not name.endswith("__"))
    return compat.tree_leaves([(args[:1] or kwargs.get("tensor")) if is_in_place else None, kwargs.get("out")])


def _call_on_copies(func: Any, args: Any, kwargs: dict[str, Any], copies: list[Tensor]) -> Any:
    storages = {copy.untyped_storage().data_ptr() for copy in copies}

    def protected(result: Tensor) -> Tensor:
        is_view = result.layout == torch.strided and result.untyped_storage().data_ptr() in storages
        return result.as_subclass(_ViewOfCopy) if is_view else result

    result = func(*args, **kwargs)
    return protected(result) if type(result) is Tensor else result


class _ViewOfCopy(Tensor):
    """Of a widened copy of the weight, to which a write would be lost."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(tensor, cls) for tensor in _written(func, args, kwargs or {})):
            raise RuntimeError("A view of a quantised weight cannot be changed. Assign to the whole weight instead")
        with compat.without_subclass_overrides():
            return _call_on_copies(func, args, kwargs or {}, [arg for arg in args[:1] if isinstance(arg, cls)])


class QuantizedWeight(Tensor):
    layer: Any
    is_transposed: bool  # it is [inputs, outputs]
    is_view: bool  # it is the transpose of the layer's weight
    is_detached: bool

    @staticmethod
    def of(layer: Any, is_view: bool = False, is_detached: bool = False) -> "QuantizedWeight":
        stored = layer.quantized
        shape, is_transposed = (len(stored.blocks), stored.columns), stored.is_transposed != is_view
        weight: QuantizedWeight = compat.make_wrapper_subclass(
            QuantizedWeight, shape[::-1] if is_transposed else shape, dtype=stored.dtype, device=stored.blocks.device
        )
        vars(weight).update(layer=layer, is_transposed=is_transposed, is_view=is_view, is_detached=is_detached)
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls) and first._is_current():
            if func in DESCRIBING or func in (Tensor.is_contiguous, Tensor.element_size):
                with compat.without_subclass_overrides():
                    return func(*args, **kwargs)
            if func in _DETACHING or func in _TRANSPOSING:
                return cls.of(
                    first.layer, first.is_view != (func in _TRANSPOSING), first.is_detached or func in _DETACHING
                )
            if func is Tensor.contiguous or (func in _FREEZING and (*args[1:], *kwargs.values()) == (False,)):
                return first
        for written in _written(func, args, kwargs):
            if isinstance(written, cls) and written._is_current():
                written.layer.widen()
        if (product := cls._product(func, args, kwargs)) is not None:
            return product
        is_copy = isinstance(first, cls) and first._is_current()
        args, kwargs = compat.tree_map_only(cls, cls._values, (args, kwargs))
        return _call_on_copies(func, args, kwargs, [args[0]]) if is_copy else func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = compat.tree_map_only(cls, cls._values, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def _product(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if kwargs or len(args) not in (2, 3):
            return None
        if func is F.linear or func in _MATMUL:
            input, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        elif func in (torch.addmm, Tensor.addmm) and args[1].dim() == 2:
            bias, input, weight = args
        else:
            return None
        if not isinstance(weight, cls) or not weight._is_current() or weight.is_transposed == (func is F.linear):
            return None
        stored = weight.layer.quantized
        if isinstance(input, cls) or (bias is not None and bias.shape != stored.blocks.shape[:1]):
            return None
        return quantized_linear(input, stored.blocks, stored.columns, bias)

    def _is_current(self) -> bool:
        return "quantized" in vars(self.layer)

    def _values(self) -> Tensor:
        if not self._is_current():
            own: Tensor = self.layer.weight.data if self.is_detached else self.layer.weight
            return own.T if self.is_view else own
        stored = self.layer.quantized
        weight = widened_weight(stored.blocks, stored.columns, stored.dtype)
        return weight.T if self.is_transposed else weight
