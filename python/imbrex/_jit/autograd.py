"""Enters a kernel's call in autograd's graph: a Map with its gradient, any other with the reason it has none."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from imbrex._jit import no_gradient
from imbrex._jit.build import Build, Schedule
from imbrex._jit.registry import members_of, registered

_SCALARS = float, torch.SymInt, torch.SymFloat  # An operator takes these types as they are.

# The backward pass is an operator, so that its kernel is compiled when a graph first runs, and not when it is traced.
_library = torch.library.Library("imbrex", "FRAGMENT")
_library.define(
    "user_kernel_backward(str key, Tensor[] inputs, Tensor[] douts, int[] wanted, Tensor? seed, str keywords,"
    " Scalar[] values) -> Tensor[]"
)


def _backward(key: str, inputs: list[Tensor], douts: list[Tensor], wanted: list[int], *args: Any) -> Any:
    (seed, keywords, values), kernel = args, registered(key)
    members = members_of(keywords, values)
    forward = kernel._builds_for(inputs[0].device, tuple(members))[0]
    return kernel._backward(forward, inputs, douts, wanted, seed, members)


def _backward_shapes_only(key: str, inputs: list[Tensor], douts: list[Tensor], wanted: list[int], *args: Any) -> Any:
    return [inputs[number].new_empty(inputs[number].shape) for number in wanted]


_library.impl("user_kernel_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("imbrex::user_kernel_backward", _backward_shapes_only, lib=_library)


class _Map(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], outputs: list[Tensor], seed: Tensor | None, *inputs: Tensor) -> Any:
        ctx.call = call
        ctx.save_for_backward(*(t.clone() if t is not None and t.is_inference() else t for t in (seed, *inputs)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> Any:
        (key, name, keywords, values), (seed, *inputs) = ctx.call, ctx.saved_tensors
        wanted = [number for number, is_wanted in enumerate(ctx.needs_input_grad[3:]) if is_wanted]
        with torch.no_grad():
            found = torch.ops.imbrex.user_kernel_backward(key, inputs, list(douts), wanted, seed, keywords, values)
        gradients = dict(zip(wanted, no_gradient.once_differentiable(name, found, [*inputs, *douts]), strict=True))
        return None, None, None, *map(gradients.get, range(len(inputs)))


def _why_no_gradient(build: Build, out: Sequence[Any], members: Mapping[str, Any]) -> str | None:
    if build.updated:
        return "since it has an InOut operand: detach its arguments, or give it an Out"
    if any(isinstance(given, Tensor) for given in out):
        return "when it writes to a tensor given as out=: detach its arguments, or let it make its outputs"
    if any(isinstance(value, Tensor) and value.requires_grad for value in members.values()):
        return "for a member: make that tensor an operand"
    if build.schedule != Schedule.map:
        return "since it is not a Map: give it one with imbrex.differentiable, or detach its arguments"
    return None


def record(
    key: str,
    build: Build,
    inputs: Sequence[Tensor],
    outputs: list[Tensor],
    out: Sequence[Any],
    seed: Tensor | None,
    members: Mapping[str, Any],
) -> list[Tensor]:
    """Adds a call that has already run to autograd's graph, and returns its outputs."""
    reason = _why_no_gradient(build, out, members)
    if reason is None:
        values = [value if isinstance(value, _SCALARS) else float(value) for value in members.values()]
        return list(_Map.apply((key, build.name, " ".join(members), values), outputs, seed, *inputs))
    given = [tensor for tensor in out if isinstance(tensor, Tensor)]
    made = [output for output in outputs if not any(output is tensor for tensor in given)]
    written = [*given, *(inputs[number] for number in build.updated)]
    # The results are the same objects as `made`, so `outputs` holds them.
    no_gradient.refuse(f"{build.name} has no gradient {reason}", made, [*inputs, *members.values()], written)
    return outputs
