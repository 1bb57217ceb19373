"""Builds formulas out of calls, and defines the tensor that holds one until something needs its values."""

import math
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import FLOATS, can_bypass_dispatcher
from imbrex._eager.formulas.rules import IN_PLACE, REDUCTIONS, RULES, Rule, is_exact_in_float
from imbrex._eager.formulas.sealed import is_in_sealed_function
from imbrex._eager.formulas.watch import Watch
from imbrex._ops.formula import MOST_VALUES, Formula, Step, evaluate, values_of, with_inputs
from imbrex._runtime import pool
from imbrex._runtime.calls import DESCRIBING, tensors_in
from imbrex._runtime.modes import OwnTensor

LEAST_ELEMENTS, FEWEST_COLUMNS = 1 << 20, 256  # Below either, Python or the set-up of each row costs what is saved.
_MOST_COLUMNS = 1 << 19  # A reduction adds a row's blocks one by one, so a longer row's sum would lose accuracy.
_MOST_MATRICES = 4  # A formula keeps a copy of each input, so one that accumulates whole matrices has to end.

_CONVERSIONS = {Tensor.float: torch.float32, Tensor.bfloat16: torch.bfloat16, Tensor.half: torch.float16}
STARTING = {*RULES, *REDUCTIONS, *_CONVERSIONS, Tensor.to}  # These calls may start a formula of plain tensors.
# These assignments take a tensor's memory, and do not ask its class first.
ASSIGNING = {getattr(Tensor, name).__set__ for name in ("data", "grad")}


class Deferred(OwnTensor):
    """It has its memory, but not yet its values. Once it is filled, it becomes a plain tensor.

    Its formula's inputs are copies, so nothing that is written in the meantime changes it.
    """

    formula: Formula | None = None  # It is None once the tensor is filled.
    plain: Tensor  # This is the same memory. The attribute is there until `make_plain` has seen the tensor.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with compat.without_subclass_overrides():
            if func not in DESCRIBING:
                if (result := try_formula(func, args, kwargs)) is not None:
                    return result
                make_plain(tensors_in((args, kwargs)))
                if any(issubclass(kind, Tensor) and kind not in _TYPES for kind in types):
                    return NotImplemented  # The other class then gets the call.
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Handles an operator that is called from outside Python, as by TorchScript."""
        for tensor in filter(_is_waiting, tensors_in((args, kwargs))):
            _fill(tensor)
        return super().__torch_dispatch__(func, types, args, kwargs or {})


_PLAIN_TYPES = Tensor, torch.nn.Parameter
_TYPES = *_PLAIN_TYPES, Deferred
_filling = threading.RLock()  # Several threads may read one tensor at once.


def _formula_of(value: Any) -> Formula | None:
    return value.formula if type(value) is Deferred else None


def _is_waiting(value: Any) -> bool:
    return _formula_of(value) is not None


def _fill(tensor: Tensor) -> None:
    with _filling, compat.without_overrides(), compat.without_dispatch_modes(), compat.outside_transforms():
        if type(tensor) is not Deferred or tensor.formula is None:
            return
        out = _as_matrix(tensor.plain)
        numbers = out if out.dtype in FLOATS else pool.empty(out.shape, None, torch.bfloat16)
        evaluate(tensor.formula, out.shape[1], numbers)
        if numbers is not out:
            with torch.inference_mode(out.is_inference()):
                torch.ne(numbers, 0, out=out)
        tensor.formula = None


def make_plain(tensors: Sequence[Tensor]) -> None:
    """Fills those that are deferred, and turns each into a plain tensor in the place of the same Python object.

    One that PyTorch's C++ holds too keeps its class, or that holder would be left with another object.
    """
    for tensor in [tensor for tensor in tensors if type(tensor) is Deferred]:
        with _filling, compat.without_overrides():
            _fill(tensor)
            if type(tensor) is not Deferred or (plain := vars(tensor).pop("plain", None)) is None:
                continue
            del tensor.formula
            if compat.swap_tensors is not None and not tensor.requires_grad and not compat.is_held_by_cpp(tensor):
                compat.swap_tensors(tensor, plain)
                tensor.__class__, plain.__class__ = Tensor, Deferred  # type: ignore[assignment]


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.product: weakref.ref[Tensor] | None = None  # It is the latest matmul's result, where deferring starts.
        self.deferred: list[weakref.ref[Deferred]] = []

    def waiting(self) -> list[Deferred]:
        alive = [each for reference in self.deferred if (each := reference()) is not None]
        alive = [each for each in alive if _is_waiting(each)]
        self.deferred = [*map(weakref.ref, alive)]
        return alive


_of_thread = _OfThread()
_watch = Watch(lambda: make_plain(_of_thread.waiting()))


def note_product(result: Any) -> None:
    _of_thread.product = weakref.ref(result) if type(result) is Tensor else None


def _is_product(tensor: Tensor) -> bool:
    return _of_thread.product is not None and _of_thread.product() is tensor


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)


def _is_row_major(tensor: Tensor) -> bool:
    """Stock would give the result another layout if an operand had one."""
    return tensor.is_contiguous() or (
        tensor.dim() == 2 and tensor.stride(1) == 1 and tensor.stride(0) >= tensor.shape[1]
    )


def _is_operand(tensor: Tensor, shape: torch.Size) -> bool:
    """Says whether it is a whole matrix of this shape, or has one value for each row, each column or all."""
    own = (1,) * (len(shape) - tensor.dim()) + tuple(tensor.shape)
    if own[:-1] not in (shape[:-1], (1,) * (len(shape) - 1)) or own[-1] not in (shape[-1], 1):
        return False
    if (own == shape or tensor.dim() > 2) and not _is_row_major(tensor):
        return False
    if tensor.dtype is torch.int64 and own != shape:
        return is_exact_in_float(int(tensor.min())) and is_exact_in_float(int(tensor.max()))
    return tensor.dtype in FLOATS or tensor.dtype is torch.bool


def _common_shape(args: Sequence[Any]) -> torch.Size | None:
    """Returns the shape of the result, if it is large and a formula can have all of these as its operands."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not tensors or not all(_is_waiting(t) or (type(t) in _PLAIN_TYPES and not t.is_nested) for t in tensors):
        return None
    rank = max(map(Tensor.dim, tensors))
    shape = torch.Size(max(t.shape[axis] if t.dim() >= -axis else 1 for t in tensors) for axis in range(-rank, 0))
    if rank < 2 or math.prod(shape) < LEAST_ELEMENTS or shape[-1] < FEWEST_COLUMNS:
        return None
    is_usual = can_bypass_dispatcher(tuple(t.plain if type(t) is Deferred else t for t in tensors))
    are_numbers = all(isinstance(arg, Tensor) or is_exact_in_float(arg) for arg in args)
    return shape if is_usual and are_numbers and all(_is_operand(tensor, shape) for tensor in tensors) else None


def _read(value: Any, copies: bool = False) -> Formula:
    if not isinstance(value, Tensor):
        return torch.full((1, 1), value, dtype=torch.float32, device="cpu")
    if (formula := _formula_of(value)) is not None:
        return formula
    matrix = _as_matrix(value)
    if matrix.dtype in FLOATS and not copies:
        return matrix
    dtype = {torch.bool: torch.bfloat16, torch.int64: torch.float32}.get(matrix.dtype, matrix.dtype)
    return pool.empty(matrix.shape, None, dtype).copy_(matrix)


def _evaluated(formula: Formula, columns: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    out = pool.empty(shape, None, dtype)
    evaluate(formula, columns, _as_matrix(out))
    return out


def _should_defer(args: Sequence[Any], shape: torch.Size) -> bool:
    """A call is deferred if it goes on from a product, or if it broadcasts to a mask for one that does."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not any(type(tensor) is Deferred or _is_product(tensor) for tensor in tensors):
        is_broadcast = all(tensor.shape != shape for tensor in tensors)
        if not (is_broadcast and any(each.shape == shape for each in _of_thread.waiting())):
            return False
    if compat.make_subclass is None or not compat.CAN_REPLACE_TENSORS:
        return False
    return is_in_sealed_function(Deferred) or _watch.begin()


def _elementwise(rule: Rule, args: Sequence[Any], in_place: bool = False) -> Tensor | None:
    if len(args) != rule.arguments or (shape := _common_shape(args)) is None:
        return None
    if (dtype := rule.result_type(*args)) is None or not isinstance(first := args[0], Tensor):
        return None
    defers = _should_defer(args, shape)
    if (in_place and (first.shape, first.dtype) != (shape, dtype)) or (
        not defers and (in_place or dtype is torch.bool)
    ):
        return None
    formula = rule.formula(partial(_read, copies=defers), *args)
    values = values_of(formula)
    matrices = sum(isinstance(value, Tensor) and value.numel() == shape.numel() for value in values)
    if len(values) >= MOST_VALUES or matrices > _MOST_MATRICES:  # One more value may be needed, for a reduction.
        return None
    if not defers:
        return _evaluated(formula, shape[-1], shape, dtype)
    if not in_place:
        plain = torch.empty(shape, dtype=dtype, device="cpu")  # Most are never filled, so the pool would only grow.
        first = compat.make_subclass(Deferred, plain)
        first.plain = plain
        _of_thread.deferred = [*map(weakref.ref, _of_thread.waiting()), weakref.ref(first)]
    first.formula = formula
    return first  # type: ignore[no-any-return]


def _is_last_axis(dim: Any, input: Tensor) -> bool:
    return type(dim) is int and dim in (-1, input.dim() - 1)


def _reduced(operation: str, input: Tensor, dim: Any = None, keepdim: Any = False, *more: Any, **options: Any) -> Any:
    if more or options or type(keepdim) is not bool or not _is_last_axis(dim, input) or input.dtype != torch.float32:
        return None
    if (shape := _common_shape([input])) is None or shape[-1] > _MOST_COLUMNS:
        return None
    out = torch.empty(shape[:-1] + (1,) * keepdim, dtype=torch.float32, device="cpu")
    evaluate(Step(operation, (_read(input),)), shape[-1], out.view(-1, 1))
    return out


def _gathered(input: Deferred, dim: Any = None, index: Any = None, *more: Any, **options: Any) -> Tensor | None:
    """Evaluates the formula only at the elements that are asked for."""
    if more or options or not _is_last_axis(dim, input) or input.dtype != torch.float32 or type(index) is not Tensor:
        return None
    if index.shape[:-1] != input.shape[:-1] or not index.numel() or not can_bypass_dispatcher((index,)):
        return None
    columns = _as_matrix(index)
    formula = with_inputs(_read(input), lambda x: x.expand(len(columns), input.shape[-1]).gather(1, columns))
    return _evaluated(formula, index.shape[-1], index.shape, torch.float32)


def _converted(input: Tensor, dtype: torch.dtype) -> Tensor | None:
    if input.dtype is dtype:
        return input if type(input) is Deferred else None
    if dtype is torch.float32:
        return _elementwise(RULES[Tensor.float], [input])
    if dtype not in FLOATS or input.dtype not in FLOATS or (shape := _common_shape([input])) is None:
        return None
    return _evaluated(_read(input), shape[-1], shape, dtype)


def _copied(out: Tensor, source: Deferred) -> Tensor | None:
    if out.dtype not in FLOATS or out.shape != source.shape or _common_shape([out, source]) is None:
        return None
    if type(out) is not Tensor or out.is_inference():
        return None
    evaluate(_read(source), out.shape[-1], _as_matrix(out))
    torch.autograd.graph.increment_version(out)
    if _is_product(out):
        note_product(None)
    return out


def try_formula(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Returns a call's result, or None if stock has to take it. Overrides of subclasses must be off."""
    if torch.is_grad_enabled() or not args or type(first := args[0]) not in _TYPES:
        return None
    is_deferred = _is_waiting(first)
    if func in REDUCTIONS:
        return _reduced(REDUCTIONS[func], *args, **kwargs)  # type: ignore[no-any-return]
    if func in (Tensor.gather, torch.gather) and is_deferred:
        return _gathered(*args, **kwargs)
    if kwargs:
        return None
    if func in _CONVERSIONS and len(args) == 1:
        return _converted(first, _CONVERSIONS[func])
    if func is Tensor.to and len(args) == 2 and type(args[1]) is torch.dtype:
        return _converted(*args)
    if func is Tensor.copy_ and len(args) == 2 and _is_waiting(args[1]):
        return _copied(*args)
    if func in IN_PLACE and is_deferred:
        return _elementwise(IN_PLACE[func], args, in_place=True)
    return _elementwise(RULES[func], args) if func in RULES else None
