"""Makes the steps that call stock PyTorch, for the operators that plans do not know."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import SymInt, Tensor

from imbrex import _torch_compat as compat
from imbrex._runtime.calls import map_tensors

_MATMULS = "aten::mm", "aten::addmm", "aten::bmm"


class _Place(int):
    """Stands among a call's arguments for the value that the plan passes at this place."""


@cache
def _writing_form(operator: Any) -> Any:
    """Returns the overload that writes to `out`, for the operators whose such form is as good as the plain one."""
    schema = compat.schema_of(operator)
    if not (torch.Tag.pointwise in operator.tags or schema.name in _MATMULS) or len(schema.returns) != 1:
        return None
    wanted = [(argument.name, argument.type) for argument in schema.arguments]
    for overload in (getattr(operator.overloadpacket, name) for name in operator.overloadpacket.overloads()):
        *arguments, last = compat.schema_of(overload).arguments
        if last.is_out and [(argument.name, argument.type) for argument in arguments] == wanted:
            return overload, last.name
    return None


def results_in(returned: Any) -> list[Any]:
    """Returns an operator's results as one list, with None for each that it has left out."""
    if isinstance(returned, tuple | list):
        return [result for part in returned for result in results_in(part)]
    return [returned if isinstance(returned, Tensor) else None]


def _put(result: Tensor | None, target: Tensor, operator: Any) -> None:
    if result is None:  # A real kernel leaves out a gradient that its fake form makes, which then stands for zeros.
        target.zero_()
    elif result.dtype != target.dtype or result.shape != target.shape:
        raise RuntimeError(f"{operator} gives another result than its fake form says")
    else:
        target.copy_(result)


def foreign_call(
    operator: Any, args: Any, kwargs: dict[str, Any], results: list[Tensor | None]
) -> tuple[Callable[..., None], list[Any]]:
    """Returns a function that makes the call, and the fake tensors and sizes that it has to be given.

    `results` says where to put each of the operator's results. It has None for one that is absent, or is an argument.
    """
    values: list[Any] = []

    def place_of(value: Any) -> _Place:
        values.append(value)
        return _Place(len(values) - 1)

    if results and results[0] is not None and (form := _writing_form(operator)):
        operator, kwargs, results = form[0], {**kwargs, form[1]: results[0]}, []
    count, arguments = len(args), dict(enumerate(args)) | kwargs
    arguments = map_tensors(place_of, arguments, kind=Tensor | SymInt)  # type: ignore[arg-type]
    targets = [None if result is None else place_of(result) for result in results]
    launch = compat.without_wrapper(operator)
    direct = [(key, value) for key, value in arguments.items() if type(value) is _Place]
    nested = [(key, value) for key, value in arguments.items() if isinstance(value, list | tuple)]

    def call(*given: Any) -> None:
        filled = {**arguments}
        for key, place in direct:
            filled[key] = given[place]
        for key, parts in nested:
            filled[key] = [given[part] if type(part) is _Place else part for part in parts]
        positional = [*map(filled.pop, range(count))]
        returned = launch(*positional, **filled)
        if targets:
            for target, result in zip(
                targets, [returned] if type(returned) is Tensor else results_in(returned), strict=True
            ):
                if target is not None:
                    _put(result, given[target], operator)

    return call, values
