"""Makes a torch.library operator, with its shape-only version and its gradient, out of one function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.function import Function
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import are_unwatched
from imbrex._dispatch.run import OnGpu, ShapesOnly, on_cpu
from imbrex._runtime import counters
from imbrex._runtime.native import native
from imbrex._runtime.precision import FP8_FORMATS, for_native, switch_of
from imbrex._runtime.target import clock, is_gpu

_library = torch.library.Library("imbrex", "DEF")

PRECISION = 'str precision=""'  # the last argument of a product


class ImbrexFunction(Function):
    """The base of imbrex's own nodes in an autograd graph."""


def _first_tensor(args: tuple[Any, ...]) -> Any:
    return args[0][0] if isinstance(args[0], list) else args[0]


def _bytes_in(values: Any) -> int:
    if isinstance(values, Tensor):
        return values.nbytes
    return sum(map(_bytes_in, values)) if isinstance(values, tuple | list) else 0


class Operator:
    """`function(run, *args)` allocates the outputs and launches the kernel, both through `run`.

    If the schema ends with PRECISION, the operator applies that argument itself, and keeps it as `ctx.precision`.
    """

    def __init__(
        self,
        schema: str,
        function: Callable[..., Any],
        counts_as: str | Callable[..., Sequence[str]],
        flops: Callable[..., int] | None,
        stock: Callable[..., Any] | None,
        is_call: bool,
    ) -> None:
        self.name = schema.partition("(")[0]
        self.function, self._flops, self._stock, self._is_call = function, flops, stock, is_call
        self._names = (lambda *args: (counts_as,)) if isinstance(counts_as, str) else counts_as
        self._apply: Callable[..., Any] | None = None
        self._has_precision, self._takes_lists = PRECISION in schema, "Tensor[]" in schema
        self._own = slice(schema.partition("->")[0].count(",") + 1 - self._has_precision)  # the function's arguments
        _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        for key, kernel in ("CPU", self._run), ("CUDA", self._run), ("Autograd", self._with_autograd):
            _library.impl(self.name, self._completing(kernel), key)
        torch.library.register_fake(f"imbrex::{self.name}", self._run_shapes_only, lib=_library)
        self.op = getattr(torch.ops.imbrex, self.name).default
        if flops is not None:
            formula = lambda *args, out_val: flops(out_val, *args[self._own])  # noqa: E731
            register_flop_formula(self.op.overloadpacket, get_raw=True)(formula)

    def _completing(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        """The dispatcher leaves out an argument that has its default."""
        if not self._has_precision:
            return kernel
        return lambda *args: kernel(*args) if len(args) > self._own.stop else kernel(*args, "")

    def __call__(self, *args: Any) -> Any:
        # Dynamo wants the operator itself. Otherwise this saves a trip through the dispatcher.
        if is_dynamo_compiling():
            return self.op(*args)
        if not is_grad_enabled() and not self._takes_lists and are_unwatched(args):
            return self._launch(args)
        return self._with_autograd(*args)

    def gradient(
        self, save: Callable[..., None], outputs: int = 1
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Decorates `backward(ctx, *douts)`, for which `save(ctx, results, *args)` keeps what it needs.

        Only the first `outputs` results are differentiable, and the gradients of all but one may be None. Gradients
        that `backward` leaves out at the end are None.
        """
        constant, own, has_precision = self.constant, self._own, self._has_precision

        def forward(ctx: Any, *args: Any) -> Any:
            results = constant(*args)
            if has_precision:
                ctx.precision = args[-1]
            save(ctx, results, *args[own])
            ctx.set_materialize_grads(False)
            if type(results) is tuple and len(results) > outputs:
                ctx.mark_non_differentiable(*[result for result in results[outputs:] if result is not None])
            return results

        def register(backward: Callable[..., Any]) -> Callable[..., Any]:
            nones = (None,) * (own.stop + has_precision)

            def backward_if_needed(ctx: Any, *douts: Tensor | None) -> Any:
                if douts[0] is None and all(dout is None for dout in douts):
                    return nones
                gradients = backward(ctx, *douts[:outputs])
                return (*gradients, *nones[len(gradients) :])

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
        counters.record_fallback(self._names(*args[self._own])[0], reason)
        return self._stock(*args[self._own])

    def constant(self, *args: Any) -> Any:
        """The result, which autograd knows nothing of. The dispatcher is only for those who would notice."""
        if not self._takes_lists and are_unwatched(args):
            return self._launch(args)
        with compat.below_autograd():
            return self.op(*args)

    def _launch(self, args: tuple[Any, ...]) -> Any:
        if counters.active:
            return self._run(*args)
        if self._has_precision:
            native.use_precision(args[-1] or switch_of("mkldnn"))
        return self.function(on_cpu(args[0].dtype), *args[self._own])

    def _run(self, *args: Any) -> Any:
        first = _first_tensor(args)
        device, precision, args = first.device, args[-1] if self._has_precision else None, args[self._own]
        if precision is not None:
            native.use_precision(for_native(precision, device))
        run = OnGpu(first) if is_gpu(device) else on_cpu(first.dtype)
        if not counters.active:
            return self.function(run, *args)
        with compat.without_overrides():
            native.take_precision_counts()
            start = clock(device)
            outputs = self.function(run, *args)
            seconds = clock(device) - start
            flops = self._flops(outputs, *args) if self._flops else 0
            effort = counters.Effort(1, seconds, flops, _bytes_in((args, outputs)), *native.take_precision_counts())
        counters.record_kernel([*self._names(*args), *["fp8"] * (precision in FP8_FORMATS)], effort, self._is_call)
        return outputs

    def _run_shapes_only(self, *args: Any) -> Any:
        return self.function(ShapesOnly(_first_tensor(args)), *args[self._own])


def operator(
    schema: str,
    counts_as: str | Callable[..., Sequence[str]],
    *,
    flops: Callable[..., int] | None = None,
    stock: Callable[..., Any] | None = None,
    is_call: bool = True,
) -> Callable[[Callable[..., Any]], Operator]:
    """Registers the decorated function as `torch.ops.imbrex.NAME`.

    counts_as: its name in a profile, or a function of the arguments that gives the names of all it fuses.
    flops: a function of the outputs and the arguments. Without it, a profile shows bytes per second.
    stock: the same in differentiable stock calls, for every operator that a backward pass calls. Second
        derivatives and transforms go through it.
    is_call: False for a step of another operator's call, which a profile times but does not count.
    """
    return lambda function: Operator(schema, function, counts_as, flops, stock, is_call)


def stock_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor | None], dout: Tensor
) -> tuple[Tensor | None, ...]:
    """The gradients of `function(*inputs)`, as a differentiable function of the inputs and of `dout`."""
    present = [index for index, tensor in enumerate(inputs) if tensor is not None]

    def of_present(*tensors: Tensor) -> Tensor:
        given = dict(zip(present, tensors, strict=True))
        return function(*map(given.get, range(len(inputs))))

    if compat.is_functorch_active():
        gradients = torch.func.vjp(of_present, *(inputs[index] for index in present))[1](dout)
    else:
        differentiable = is_grad_enabled()
        with torch.enable_grad():
            # Aliases, so that an input that is passed twice gets each of its gradients once.
            aliases = [
                t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in inputs if t is not None
            ]
            gradients = torch.autograd.grad(of_present(*aliases), aliases, dout, create_graph=differentiable)
    return tuple(map(dict(zip(present, gradients, strict=True)).get, range(len(inputs))))
