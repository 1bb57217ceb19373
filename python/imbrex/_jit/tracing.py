"""Defines the operators that stand for users' kernels in a traced graph."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from imbrex._jit import autograd
from imbrex._jit.no_gradient import is_recorded
from imbrex._jit.registry import members_of, registered
from imbrex._ops.dropout import draw_seed
from imbrex._torch_compat import below_autograd, constant_when_traced, outside_dynamo

_CALL = "str key, Tensor[] inputs, Tensor? seed, str keywords, Scalar[] values"
_library = torch.library.Library("imbrex", "FRAGMENT")
_library.define(f"user_kernel({_CALL}, bool strict, SymInt[] sizes, int[] ranks) -> Tensor[]")
_library.define(f"user_operator({_CALL}) -> Tensor[]")


@constant_when_traced
def draws_and_updates(key: str, device: torch.device, keywords: str) -> tuple[bool, bool]:
    build = registered(key)._builds_for(device, tuple(keywords.split()))[0]
    return build.draws, bool(build.updated)


def _shapes(sizes: Sequence[int], ranks: Sequence[int]) -> list[Sequence[int]] | None:
    return [sizes[end - rank : end] for rank, end in zip(ranks, itertools.accumulate(ranks), strict=True)] or None


def _run(key: str, inputs: list[Tensor], seed: Tensor | None, *args: Any) -> Any:
    keywords, values, strict, sizes, ranks = args
    return registered(key)._run(inputs, _shapes(sizes, ranks), seed, members_of(keywords, values), strict)[0]


def _run_shapes_only(key: str, inputs: list[Tensor], seed: Tensor | None, *args: Any) -> Any:
    (keywords, _, strict, sizes, ranks), kernel, device = args, registered(key), inputs[0].device
    build = kernel._admit(kernel._builds_for(device, tuple(keywords.split()))[0], inputs, strict)
    return build.make_outputs(inputs, _shapes(sizes, ranks), device, False)


def _run_recorded(key: str, inputs: list[Tensor], seed: Tensor | None, *args: Any) -> Any:
    with below_autograd():
        outputs = torch.ops.imbrex.user_kernel(key, inputs, seed, *args)
    members = members_of(*args[:2])
    if not is_recorded(inputs, members):
        return outputs
    build = registered(key)._builds_for(inputs[0].device, tuple(members))[0]
    return autograd.record(key, build, inputs, outputs, (), seed, members)


def _run_operator(key: str, inputs: list[Tensor], seed: Tensor | None, keywords: str, values: list[float]) -> Any:
    return list(registered(key)._apply(inputs, seed, members_of(keywords, values)))


_library.impl("user_kernel", _run, "CompositeExplicitAutograd")
_library.impl("user_kernel", _run_recorded, "Autograd")
torch.library.register_fake("imbrex::user_kernel", _run_shapes_only, lib=_library)
_library.impl("user_operator", _run_operator, "CompositeImplicitAutograd")


@outside_dynamo
def _outside_the_graph(kernel: Any, *args: Any) -> Any:
    return kernel._run_recorded(*args)


def call_kernel(
    kernel: Any, inputs: Sequence[Tensor], out: Any, seed: Tensor | None, members: dict[str, float], strict: bool
) -> list[Tensor]:
    """Puts a call into the graph that is being traced. One that writes to its arguments breaks the graph instead."""
    keywords, shapes = " ".join(members), out or []
    if inputs and not any(isinstance(given, Tensor) for given in shapes):
        draws, updates = draws_and_updates(kernel._key, inputs[0].device, keywords)
        if not updates:
            seed = draw_seed(inputs[0].device) if draws and seed is None else seed
            call = kernel._key, list(inputs), seed, keywords, list(members.values()), strict
            sizes = [size for shape in shapes for size in shape]
            return list(torch.ops.imbrex.user_kernel(*call, sizes, [len(shape) for shape in shapes]))
    return list(_outside_the_graph(kernel, inputs, out, seed, members, strict))
