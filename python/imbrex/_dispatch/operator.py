"""Makes a torch.library operator, with its shape-only version and its gradient, out of one function."""

from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.function import Function
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from imbrex import _torch_compat as compat
from imbrex._dispatch.by_name import by_name, parameter_names
from imbrex._dispatch.eligibility import can_bypass_dispatcher
from imbrex._dispatch.run import OnGpu, Run, ShapesOnly, on_cpu
from imbrex._runtime import counters
from imbrex._runtime.native import native
from imbrex._runtime.precision import FP8_FORMATS, for_native, switch_of
from imbrex._runtime.target import clock, is_gpu

_library = torch.library.Library("imbrex", "DEF")

PRECISION = 'str precision=""'  # The schema of an operator that has a matmul ends with this.

Gradients = dict[str, Tensor | None]  # A backward pass returns these, by the names of the forward pass's parameters.

OPERATORS: dict[Any, "Operator"] = {}  # It finds each of ours by its `torch.ops.imbrex.NAME.default`.


class ImbrexFunction(Function):
    """The base of imbrex's own nodes in an autograd graph."""


def _first_tensor(args: Sequence[Any]) -> Any:
    first, *_ = args
    return first[0] if isinstance(first, list) else first


def bytes_in(values: Any) -> int:
    if isinstance(values, Tensor):
        return values.nbytes
    return sum(map(bytes_in, values)) if isinstance(values, tuple | list) else 0


class Operator:
    """Joins one function to PyTorch's dispatcher, to autograd and to the profile. `operator` describes its fields.

    Its *own* arguments are those that the function takes after `run`. They are all of the schema's but the precision,
    which reaches the function as `run.precision` and a gradient as `ctx.precision`.
    """

    def __init__(
        self,
        schema: str,
        function: Callable[..., Any],
        counts_as: str | Callable[..., Sequence[str]],
        flops: Callable[..., int] | None,
        stock: Callable[..., Any] | None,
        is_call: bool,
        can_be_planned: bool,
        skippable: Sequence[str],
    ) -> None:
        self.name, self.parameters = schema.partition("(")[0], parameter_names(schema)
        self.function, self.is_call, self.can_be_planned = function, is_call, can_be_planned
        self.skippable = skippable
        self._has_precision, self._takes_lists = PRECISION in schema, "Tensor[]" in schema
        self._own = slice(len(self.parameters) - self._has_precision)
        own_names = self.parameters[self._own]
        self._names = by_name((lambda: [counts_as]) if isinstance(counts_as, str) else counts_as, own_names)
        self._flops = None if flops is None else by_name(flops, ("outputs", *own_names))
        self._stock = stock
        self._apply: Callable[..., Any] | None = None

        _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        for key, kernel in ("CPU", self._run), ("CUDA", self._run), ("Autograd", self._with_autograd):
            _library.impl(self.name, self._completing(kernel), key)
        torch.library.register_fake(f"imbrex::{self.name}", self._run_shapes_only, lib=_library)
        self.op = getattr(torch.ops.imbrex, self.name).default
        OPERATORS[self.op] = self
        if flops is not None:
            formula = lambda *args, out_val: self.flops(out_val, *self.own_arguments(args))  # noqa: E731
            register_flop_formula(self.op.overloadpacket, get_raw=True)(formula)

    def own_arguments(self, args: Sequence[Any]) -> Sequence[Any]:
        return args[self._own]

    def precision_of(self, args: Sequence[Any], device: torch.device) -> str:
        """Returns the precision for a call's `Run`. The dispatcher leaves that argument out if it is the default."""
        if not self._has_precision:
            return "highest"
        return for_native(args[-1] if len(args) == len(self.parameters) else "", device)

    def profile_names(self, *own: Any) -> Sequence[str]:
        return self._names(*own)

    def flops(self, outputs: Any, *own: Any) -> int:
        return 0 if self._flops is None else self._flops(outputs, *own)

    def _completing(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        """Puts back the precision where the dispatcher has left it out."""
        if not self._has_precision:
            return kernel
        return lambda *args: kernel(*args) if len(args) == len(self.parameters) else kernel(*args, "")

    def __call__(self, *args: Any, **named: Any) -> Any:
        """Takes every argument of the schema, by position or by name."""
        if named:
            args = (*args, *[named.pop(name) for name in self.parameters[len(args) :]])
            if named:
                raise TypeError(f"imbrex::{self.name} got the unexpected arguments {', '.join(named)}")
        # Dynamo wants the operator itself. Otherwise this saves a trip through the dispatcher.
        if is_dynamo_compiling():
            return self.op(*args)
        if not is_grad_enabled() and not self._takes_lists and can_bypass_dispatcher(args):
            return self._launch(args)
        return self._with_autograd(*args)

    def gradient(
        self, save: Callable[..., None], outputs: int = 1
    ) -> Callable[[Callable[..., Gradients]], Callable[..., Gradients]]:
        """Decorates `backward(ctx, *douts)`, which returns the gradients that are not None by their parameters' names.

        `save` keeps what that needs. It names what it reads: `ctx`, `outputs`, and any of the operator's parameters.
        In both, `ctx.needs.weight` says whether `weight` needs a gradient. Only the first `outputs` results are
        differentiable, and the gradients of all but one of them may be None.
        """
        constant, has_precision, parameters = self.constant, self._has_precision, self.parameters
        save = by_name(save, ("ctx", "outputs", *parameters[self._own]))
        needs_of = cache(namedtuple("Needs", parameters)._make)  # type: ignore[attr-defined]

        def forward(ctx: Any, *args: Any) -> Any:
            results = constant(*args)
            ctx.needs = needs_of(ctx.needs_input_grad)
            if has_precision:
                ctx.precision = args[-1]
            save(ctx, results, *args)
            ctx.set_materialize_grads(False)
            if type(results) is tuple and len(results) > outputs:
                ctx.mark_non_differentiable(*[result for result in results[outputs:] if result is not None])
            return results

        def register(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
            def backward_if_needed(ctx: Any, *douts: Tensor | None) -> Any:
                if douts[0] is None and all(dout is None for dout in douts):
                    return (None,) * len(parameters)
                return tuple(map(backward(ctx, *douts[:outputs]).get, parameters))

            members = {"forward": staticmethod(forward), "backward": staticmethod(backward_if_needed)}
            kind = type("Imbrex" + self.name.title().replace("_", ""), (ImbrexFunction,), members)
            self._apply = compat.shortest_apply(kind)
            return backward

        return register

    def _with_autograd(self, *args: Any) -> Any:
        if self._stock is not None and (compat.is_transforming() or compat.is_legacy_batched(args[0])):
            return self._through_stock("a transform is active", args)
        if not (is_grad_enabled() and compat.any_requires_grad(*args)):
            return self.constant(*args)
        if self._apply is not None:
            return self._apply(*args)
        return self._through_stock("a second derivative is wanted", args)

    def _through_stock(self, reason: str, args: tuple[Any, ...]) -> Any:
        if self._stock is None:
            raise RuntimeError(f"imbrex::{self.name} has no derivative")
        own = self.own_arguments(args)
        counters.record_fallback(self.profile_names(*own)[0], reason)
        return self._stock(*own)

    def constant(self, *args: Any) -> Any:
        """Returns the result, which autograd knows nothing of. The dispatcher is only for those who would notice."""
        if not self._takes_lists and can_bypass_dispatcher(args):
            return self._launch(args)
        with compat.below_autograd():
            return self.op(*args)

    def bypassing_dispatcher(self, *args: Any) -> Any:
        """Calls an operator that takes lists. The caller has asked `can_bypass_dispatcher` about all their tensors."""
        return self._run(*args)

    def _launch(self, args: tuple[Any, ...]) -> Any:
        """Does what `_run` does, in less time, for tensors that are known to be on an ordinary CPU."""
        if counters.active:
            return self._run(*args)
        precision = (args[-1] or switch_of("mkldnn")) if self._has_precision else "highest"
        return self.function(on_cpu(args[0].dtype, precision), *args[self._own])

    def _run(self, *args: Any) -> Any:
        first, own = _first_tensor(args), self.own_arguments(args)
        device, precision = first.device, self.precision_of(args, first.device)
        counts = native.PrecisionCounts() if counters.active else None
        run = OnGpu(first, precision, counts) if is_gpu(device) else Run(first.dtype, precision, counts)
        if counts is None:
            return self.function(run, *own)
        with compat.without_overrides():
            start = clock(device)
            outputs = self.function(run, *own)
            seconds, flops = clock(device) - start, self.flops(outputs, *own)
            effort = counters.Effort(
                1, seconds, flops, bytes_in((own, outputs)), counts.narrow, counts.guarded, counts.int8
            )
        counters.record_kernel([*self.profile_names(*own), *["fp8"] * (precision in FP8_FORMATS)], effort, self.is_call)
        return outputs

    def _run_shapes_only(self, *args: Any) -> Any:
        first = _first_tensor(args)
        return self.function(ShapesOnly(first, self.precision_of(args, first.device)), *self.own_arguments(args))


def operator(
    schema: str,
    counts_as: str | Callable[..., Sequence[str]],
    *,
    flops: Callable[..., int] | None = None,
    stock: Callable[..., Any] | None = None,
    is_call: bool = True,
    can_be_planned: bool = True,
    skippable: Sequence[str] = (),
) -> Callable[[Callable[..., Any]], Operator]:
    """Registers the decorated `function(run, *args)` as `torch.ops.imbrex.NAME`.

    The function allocates its outputs with `run.empty`, and makes its native calls with `run`.

    counts_as: its name in a profile, or a function that gives the names of all that it fuses.
    flops: a function that counts its arithmetic. Without it, a profile shows bytes per second. Both of these functions
        name the parameters that they read, and this one may also name `outputs`.
    stock: the same in differentiable stock calls, for every operator that a backward pass calls. Second
        derivatives and transforms go through it.
    is_call: False for a step of another operator's call, which a profile times but does not count.
    can_be_planned: False if the function does more than allocate through `run`, take views and call `run` with data:
        if it reads a tensor or a result of `run`, or computes with stock's calls.
    skippable: the parameters of its native call whose tensors may each be left out, with no effect on the other
        results. A plan leaves out those that nothing reads.
    """
    return lambda function: Operator(schema, function, counts_as, flops, stock, is_call, can_be_planned, skippable)


def stock_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor | None], dout: Tensor
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of `function(*inputs)`, as a differentiable function of the inputs and of `dout`."""
    present = [index for index, tensor in enumerate(inputs) if tensor is not None]

    def of_present(*tensors: Tensor) -> Tensor:
        given = dict(zip(present, tensors, strict=True))
        return function(*map(given.get, range(len(inputs))))

    if compat.is_functorch_active():
        gradients = torch.func.vjp(of_present, *(inputs[index] for index in present))[1](dout)
    else:
        differentiable = is_grad_enabled()
        with torch.enable_grad():
            # Aliases give an input that is passed twice each of its gradients once.
            aliases = [
                t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in inputs if t is not None
            ]
            gradients = torch.autograd.grad(of_present(*aliases), aliases, dout, create_graph=differentiable)
    return tuple(map(dict(zip(present, gradients, strict=True)).get, range(len(inputs))))
