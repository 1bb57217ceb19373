"""Says which formula each of stock's element-wise calls stands for."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from imbrex._dispatch.eligibility import FLOATS
from imbrex._ops.formula import Formula, Step

Read = Callable[[Any], Formula]  # It gives the formula of a tensor or a number.


class Rule(NamedTuple):
    """Both functions take the call's arguments, which are tensors and numbers."""

    arguments: int
    result_type: Callable[..., torch.dtype | None]  # It gives None if a formula would not compute what stock does.
    formula: Callable[..., Formula]  # It takes a `Read` first.


def _is(value: Any, *dtypes: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dtype in dtypes


def _float_result(*values: Any, also: tuple[torch.dtype, ...] = ()) -> torch.dtype | None:
    """A formula computes in float32, so it cannot stand for arithmetic that rounds to 16 bits."""
    are_floats = all(not isinstance(value, Tensor) or _is(value, *FLOATS, *also) for value in values)
    return torch.float32 if are_floats and torch.result_type(values[0], values[-1]) is torch.float32 else None


def _compared(a: Any, b: Any) -> torch.dtype | None:
    return torch.bool if torch.result_type(a, b) in (torch.float32, torch.int64) else None


def _of_flags(*values: Any) -> torch.dtype | None:
    return torch.bool if all(_is(value, torch.bool) for value in values) else None


def _chosen(flags: Any, a: Any, b: Any) -> torch.dtype | None:
    return _float_result(a, b) if _is(flags, torch.bool) else None


def _filled(input: Any, flags: Any, value: Any) -> torch.dtype | None:
    return _chosen(flags, input, input) if not isinstance(value, Tensor) else None


def _step(operation: str, *order: int) -> Callable[..., Formula]:
    """Returns the formula of one operation. `order` rearranges the call's arguments."""
    return lambda read, *args: Step(operation, tuple(read(args[place]) for place in order or range(len(args))))


def _scaling(operation: str) -> Callable[..., Formula]:
    """Does the same, and leaves out a factor of one, as a temperature usually is."""
    return lambda read, a, b: read(a) if not isinstance(b, Tensor) and b == 1 else _step(operation)(read, a, b)


def is_exact_in_float(number: Any) -> bool:
    """Says whether it is a number that stock would take to float32 just as a formula does."""
    if type(number) is float:
        return not math.isfinite(number) or abs(number) <= torch.finfo(torch.float32).max
    return type(number) is int and abs(number) <= 1 << 24


_BY_NAME = {
    "add __add__ __radd__": Rule(2, _float_result, _step("add")),
    "sub __sub__": Rule(2, _float_result, _step("subtract")),
    "__rsub__": Rule(2, _float_result, _step("subtract", 1, 0)),
    "mul __mul__ __rmul__": Rule(2, lambda a, b: _float_result(a, b, also=(torch.bool,)), _scaling("multiply")),
    "div __truediv__": Rule(2, _float_result, _scaling("divide")),
    "neg __neg__": Rule(1, _float_result, _step("negate")),
    "exp": Rule(1, _float_result, _step("exp")),
    "tanh": Rule(1, _float_result, _step("tanh")),
    "lt __lt__": Rule(2, _compared, _step("less")),
    "gt __gt__": Rule(2, _compared, _step("less", 1, 0)),
    "le __le__": Rule(2, _compared, _step("less_or_equal")),
    "ge __ge__": Rule(2, _compared, _step("less_or_equal", 1, 0)),
    "eq __eq__": Rule(2, _compared, _step("equal")),
    "ne __ne__": Rule(2, _compared, _step("not_equal")),
    "__invert__ logical_not": Rule(1, _of_flags, lambda read, flags: _step("equal")(read, flags, 0)),
    "__and__ logical_and": Rule(2, _of_flags, _step("multiply")),
    "masked_fill": Rule(3, _filled, _step("where", 1, 2, 0)),
    "zeros_like": Rule(1, _float_result, lambda read, _: read(0)),
    "float": Rule(1, lambda x: torch.float32 if _is(x, *FLOATS[1:], torch.bool) else None, lambda read, x: read(x)),
}

RULES: dict[Any, Rule] = {
    call: rule
    for names, rule in _BY_NAME.items()
    for name in names.split()
    for owner in ((Tensor,) if name.startswith("_") else (Tensor, torch))
    if callable(call := getattr(owner, name, None))
}
RULES[torch.where] = Rule(3, _chosen, _step("where"))

IN_PLACE: dict[Any, Rule] = {
    getattr(Tensor, in_place): RULES[getattr(Tensor, name)]
    for name in ("add", "sub", "mul", "div", "neg", "exp", "tanh", "masked_fill")
    for in_place in (f"{name}_", f"__i{name}__")
    if hasattr(Tensor, in_place)
}

REDUCTIONS = {Tensor.sum: "row_sum", torch.sum: "row_sum", Tensor.amax: "row_max", torch.amax: "row_max"}
