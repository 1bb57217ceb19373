"""Lets an operator's callbacks name only the arguments that they read."""

import inspect
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import TypeVar

_Result = TypeVar("_Result")


def parameter_names(schema: str) -> tuple[str, ...]:
    """Returns the names in a torch.library schema, such as ("input", "dim") for "f(Tensor input, int dim) -> ()"."""
    parameters = schema.partition("(")[2].rpartition(") ->")[0]
    return tuple(parameter.partition("=")[0].split()[-1] for parameter in parameters.split(","))


def by_name(callback: Callable[..., _Result], names: Sequence[str]) -> Callable[..., _Result]:
    """Returns a function that takes a value for each of `names`, and passes `callback` those that it declares.

    `by_name(lambda c, a: c - a, "abc")(1, 2, 3)` is 2. A callback that has `**others` gets all of them. The names are
    matched here, once, since eager mode cannot afford that at each call.
    """
    parameters = inspect.signature(callback).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return lambda *values: callback(**dict(zip(names, values, strict=False)))
    if unknown := [parameter.name for parameter in parameters if parameter.name not in names]:
        raise TypeError(f"{callback.__qualname__} asks for {unknown[0]}, which is none of {', '.join(names)}")
    places = [names.index(parameter.name) for parameter in parameters]
    if len(places) < 2:
        return lambda *values: callback(*[values[place] for place in places])
    pick = itemgetter(*places)
    return lambda *values: callback(*pick(values))
