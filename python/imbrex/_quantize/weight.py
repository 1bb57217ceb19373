"""Defines a quantised layer's parameter: a tensor of the old shape and type, whose values are stored as blocks.

Products with it read the blocks, and any other reading gets a widened copy. Its views are of this class too, and share
its storage, so no write is lost. In `weight.chunk(2)[0].zero_()`, `chunk` only works out sizes and strides. The schema
of `zero_` says that it writes, so the storage is widened, and the zeros go to the same place in the widened values.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from imbrex import _torch_compat as compat
from imbrex._quantize.adapted import deferred_baddbmm
from imbrex._quantize.products import ON_BLOCKS, Matrices
from imbrex._quantize.storage import QuantizedStorage
from imbrex._runtime.calls import DESCRIBING, tensors_in
from imbrex._runtime.modes import OwnTensor

_ON_BLOCKS = ON_BLOCKS | dict.fromkeys((torch.baddbmm, Tensor.baddbmm), deferred_baddbmm)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]

# These calls use a tensor's memory without going through an operator.
_READING_MEMORY = {Tensor.tolist, Tensor.__repr__, Tensor.__format__}
_LENDING_TO_NUMPY = {Tensor.numpy, Tensor.__array__}
_WRITING_MEMORY = {Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.__dlpack__}
_NAMING_MEMORY = {Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.share_memory_, Tensor.is_shared}


class QuantizedWeight(OwnTensor):
    stored: QuantizedStorage
    successor: Tensor | None  # This ordinary tensor has taken its place, and gets all calls to it.

    def __new__(cls, stored: QuantizedStorage, like: Tensor | None = None) -> "QuantizedWeight":
        """Makes the whole weight, or the view of it that has the sizes and strides of `like`."""
        like = torch.empty(stored.shape, dtype=stored.dtype, device="meta") if like is None else like
        layout = {"strides": like.stride(), "storage_offset": like.storage_offset(), "dtype": like.dtype}
        weight: QuantizedWeight = compat.make_wrapper_subclass(cls, like.shape, **layout, device=stored.blocks.device)
        weight.stored, weight.successor = stored, None
        stored.tensors[id(weight)] = weight
        return weight

    def __init__(self, stored: QuantizedStorage, like: Tensor | None = None) -> None:
        pass

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.has_blocks() or not self._is_whole():
            return copy.deepcopy(self._as_ordinary(), memo)
        weight = QuantizedWeight(copy.deepcopy(self.stored, memo))
        return nn.Parameter(weight, self.requires_grad) if isinstance(self, nn.Parameter) else weight

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles a layer's parameter as its blocks, and anything else as an ordinary tensor."""
        stored = self.stored
        if not self.has_blocks() or not stored.layers or not self._is_whole():
            return self._as_ordinary().__reduce_ex__(protocol)
        return quantized_parameter, stored.arguments()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if func in DESCRIBING and type(first) is cls and first.successor is None:
            with compat.without_subclass_overrides():
                return func(*args, **kwargs)
        if func in _ON_BLOCKS and (result := cls._on_blocks(func, args, kwargs)) is not NotImplemented:
            return result
        weights = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, cls)]
        if func == _SET_DATA and isinstance(first, cls):
            return first.set_data(args[1])
        if any(weight.successor is not None for weight in weights):
            args, kwargs = compat.tree_map_only(cls, cls._current, (args, kwargs))
            return func(*args, **kwargs)
        if isinstance(first, cls) and (result := first._use_memory(func, args[1:], kwargs)) is not NotImplemented:
            return result
        if not all(issubclass(kind, cls) or kind in (Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # The other subclass has its turn first, and we get the operators that it calls.
        with compat.without_subclass_overrides():
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and result.grad_fn is not None:
                for weight in weights:
                    weight.check_is_frozen()
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        # In inference mode we also get calls such as `reshape`, which only may give a view.
        if torch.is_inference_mode_enabled() and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if isinstance(first, cls) and (result := first._without_widening(func, args[1:], kwargs)) is not NotImplemented:
            return result
        for weight in _written_by(func, args, kwargs):
            if weight.has_blocks():
                weight.stored.widen()
        args, kwargs = compat.tree_map_only(cls, cls.values_or_copy, (args, kwargs))
        result = func(*args, **kwargs)
        if isinstance(first, cls) and torch.Tag.inplace_view in func.tags:  # It changes sizes or memory, as `t_` does.
            first._point_at(result)
        return result

    def check_is_frozen(self) -> None:
        """Lets a view pass that was made a parameter of its own, as PEFT does to transpose a weight for DoRA."""
        if self.stored.layers and self.requires_grad and self.is_leaf and self._is_whole():
            raise RuntimeError(UNFROZEN)

    def values_or_copy(self) -> Tensor:
        """Returns an ordinary tensor. It is a copy unless the storage has been widened."""
        if self.successor is not None:
            return self.successor.detach()
        with compat.without_subclass_overrides():
            stored, offset = self.stored, int(self.storage_offset())
            if stored.values is not None:
                values = stored.values
            elif (stored.is_transposed and len(stored.shape) == 2) or self.dtype != stored.dtype or self.numel() == 0:
                values = stored.read()
            else:  # A view of a few rows, or of a few experts, widens only those.
                last = offset + sum((size - 1) * step for size, step in zip(self.shape, self.stride(), strict=True))
                step = math.prod(stored.shape[1:])
                values, offset = stored.read(slice(offset // step, last // step + 1)), offset % step
            values = values if self.dtype == values.dtype else values.view(-1).view(self.dtype)
            return values.as_strided(self.shape, self.stride(), values.storage_offset() + offset)

    def set_data(self, data: Any) -> None:
        """Does `self.data = data`. Earlier views keep the old values, as they do in stock."""
        if not isinstance(data, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(data).__name__}")
        is_parameter = isinstance(self, nn.Parameter)
        if isinstance(data, QuantizedWeight) and self._can_share(data):
            with compat.without_subclass_overrides():
                _SET_DATA(self, data)
            old, self.stored = self.stored, data.stored
            self.stored.tensors[id(self)] = old.tensors.pop(id(self))
            self.stored.layers.update(old.layers if is_parameter else ())
            return
        if is_parameter and self.has_blocks():
            self.stored.widen()
        if isinstance(data, QuantizedWeight) and data.has_blocks():
            data.stored.widen()
        self._point_at(data.values_or_copy() if isinstance(data, QuantizedWeight) else data)

    def follow_storage(self) -> None:
        """Starts to use the values of a storage that has just been widened."""
        has_history = self.requires_grad and not isinstance(self, nn.Parameter)  # A successor would lose it.
        if self.successor is None and not has_history:
            self._point_at(self.values_or_copy())

    def _point_at(self, values: Tensor) -> None:
        """Gives it a successor with these values. It gets their memory too, which `other.data = self` takes unasked."""
        with compat.without_subclass_overrides():
            if self.successor is not None:
                self.successor.data = values
            elif isinstance(self, nn.Parameter):
                self.successor = nn.Parameter(values.detach(), requires_grad=self.requires_grad)
            else:
                self.successor = values.detach()
            if type(values) in (Tensor, nn.Parameter):
                _SET_DATA(self, values)

    def _can_share(self, other: "QuantizedWeight") -> bool:
        are_blocks = self.successor is None and other.has_blocks()
        return are_blocks and other._is_whole() and other.stored.is_transposed == self.stored.is_transposed

    def has_blocks(self) -> bool:
        return self.successor is None and self.stored.values is None

    def _current(self) -> Tensor:
        return self if self.successor is None else self.successor

    def _as_ordinary(self) -> Tensor:
        if self.successor is not None:
            return self.successor
        values = self.values_or_copy().clone()
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    def _is_whole(self) -> bool:
        stored = self.stored
        is_dense = self.is_contiguous() and int(self.storage_offset()) == 0
        return is_dense and self.shape == stored.shape and self.dtype == stored.dtype

    def matrices(self) -> Matrices | None:
        """Describes it for a kernel, if it is frozen and consists of whole experts, or of whole rows of blocks."""
        stored = self.stored
        with compat.without_subclass_overrides():
            if not self.has_blocks() or self.requires_grad or self.dtype != stored.dtype or self.dim() < 2:
                return None
            if self._is_whole():
                return Matrices(stored, stored.is_transposed)
            shape, strides, offset = [*self.shape], [*self.stride()], int(self.storage_offset())
        if is_swapped := strides[-1] != 1:
            shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
        *_, height, width = stored.shape
        if 0 in shape or shape[-1] != width or strides != [height * width, width, 1][-len(shape) :]:
            return None
        first, is_matrix = offset // (height * width), offset % (height * width) == 0 and shape[-2] == height
        if len(stored.shape) == 3 and is_matrix:
            index: Any = first if len(shape) == 2 else slice(first, first + shape[0])
        elif len(stored.shape) == len(shape) == 2 and offset % width == 0 and (is_matrix or not stored.is_transposed):
            index = ... if is_matrix else slice(offset // width, offset // width + shape[0])
        else:
            return None
        part = stored if index is ... else stored.mapped(lambda part: part[index])
        return Matrices(part, is_transposed=stored.is_transposed != is_swapped)

    @classmethod
    def _on_blocks(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Takes a call that a kernel can serve from the blocks, and returns NotImplemented for another."""
        operands = list(args)
        for place, operand in enumerate(args):
            if isinstance(operand, cls):
                if (matrices := operand.matrices()) is None:
                    return NotImplemented
                operands[place] = matrices
        return _ON_BLOCKS[func](*operands, **kwargs)

    def _use_memory(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Takes the calls that need real memory, and returns NotImplemented for the others."""
        if func in _READING_MEMORY:
            return func(self.values_or_copy(), *args, **kwargs)
        if func not in _LENDING_TO_NUMPY and func not in _WRITING_MEMORY and func not in _NAMING_MEMORY:
            return NotImplemented
        if func in _WRITING_MEMORY or not self.stored.layers:  # A copy such as `weight.float()` has no layer to spare.
            self.stored.widen()
        if self.stored.values is not None:
            return func(self.values_or_copy(), *args, **kwargs)
        if func in _LENDING_TO_NUMPY:
            array = func(self.values_or_copy(), *args, **kwargs)
            array.flags.writeable = False
            return array
        if func in (Tensor.untyped_storage, Tensor.storage):
            return NotImplemented  # Stock gives a storage that refuses access.
        if func is Tensor.share_memory_ and self.stored.scales is not None:
            func(self.stored.scales)
        result = func(self.stored.blocks)
        return self if func is Tensor.share_memory_ else result

    def _without_widening(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Takes the operators that need no values, and returns NotImplemented for the others."""
        stored = self.stored
        if not self.has_blocks():
            return NotImplemented
        if func.is_view and not any(isinstance(tensor, QuantizedWeight) for tensor in tensors_in((args, kwargs))):
            whole = torch.empty(stored.shape, dtype=stored.dtype, device="meta").view(-1).view(self.dtype)
            views = func(whole.as_strided(self.shape, self.stride(), self.storage_offset()), *args, **kwargs)
            with torch.inference_mode(self.is_inference()):  # A view is of its base's kind.
                return compat.tree_map_only(Tensor, lambda like: QuantizedWeight(stored, like), views)
        if not self._is_whole():
            return NotImplemented
        if func is compat.COPY_TO:
            dtype = kwargs.get("dtype") or self.dtype
            if dtype.is_floating_point and dtype.itemsize > 1:
                return QuantizedWeight(stored.converted(dtype, kwargs.get("device") or self.device))
        elif func is torch.ops.aten.set_.source_Tensor and args[0] is self:  # Each parametrisation begins with this.
            return self
        elif func is torch.ops.aten.embedding.default:  # It comes here if `__torch_function__` was switched off.
            return self._on_blocks(F.embedding, (args[0], self), {})
        elif func is torch.ops.aten.index.Tensor and len(args[0]) == 1:
            return self._gathered(args[0][0])
        elif func is torch.ops.aten.copy_.default and args[0].shape == self.shape and self._take(args[0]):
            return self
        return NotImplemented

    def _gathered(self, index: Tensor) -> Any:
        """Does `self[index]`, for a list of rows or of experts. Copies of experts stay quantised, for their product."""
        if index.dim() != 1 or isinstance(index, QuantizedWeight):
            return NotImplemented
        if self.dim() == 3:
            return QuantizedWeight(self.stored.mapped(lambda part: part[index]))
        return NotImplemented if self.stored.is_transposed else self.stored.read(index)

    def _take(self, source: Tensor) -> bool:
        """Copies into the whole weight if it can stay quantised, and says whether it did."""
        if not isinstance(source, QuantizedWeight):
            return type(source) in (Tensor, nn.Parameter) and self.stored.take_if_exact(source)
        if not self._can_share(source):
            return self.stored.take_if_exact(source.values_or_copy())
        self.stored.take(source.stored)
        return True


UNFROZEN = (
    "A layer was unfrozen after imbrex.quantize, as by modules_to_save, but its weight cannot be trained."
    " Choose what is trained first, and quantise afterwards."
)


def _written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[QuantizedWeight]:
    """Returns the quantised weights that an operator changes.

    Every operand counts as written for a collective, whose schema does not say, and for an operator such as `set_`,
    which makes them share memory.
    """
    takes_all = operator.namespace == "c10d" or torch.Tag.inplace_view in operator.tags
    written = [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(compat.schema_of(operator).arguments)
        if takes_all or (argument.alias_info is not None and argument.alias_info.is_write)
    ]
    return [tensor for tensor in tensors_in(written) if isinstance(tensor, QuantizedWeight)]


def quantized_parameter(
    blocks: Tensor, columns: int, dtype: torch.dtype, is_transposed: bool, scales: Tensor | None = None
) -> nn.Parameter:
    """Makes a frozen parameter out of plain data. Pickles name this function."""
    with torch.inference_mode(False):
        stored = QuantizedStorage(blocks, columns, dtype, is_transposed, scales)
        stored = stored.mapped(lambda part: part.clone() if part.is_inference() else part)
        return nn.Parameter(QuantizedWeight(stored), requires_grad=False)


torch.serialization.add_safe_globals([quantized_parameter])
