"""Makes a torch.library operator, with its shape-only version and its gradient, out of one function."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from imbrex._ops.run import OnGpu, Run, ShapesOnly
from imbrex._runtime.device_guard import is_gpu
from imbrex._runtime.native import allows_high_precision, native
from imbrex._runtime.target import IS_MODELLED
from imbrex._tools import profile as _profile

_library = torch.library.Library("imbrex", "DEF")


def _first_tensor(args: tuple[Any, ...]) -> Any:
    return args[0][0] if isinstance(args[0], list) else args[0]


def is_transforming() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def clock(device: torch.device) -> float:
    """For a profile, which is the one thing that waits for a GPU."""
    if IS_MODELLED:
        return float(native.modelled_seconds())
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(device).synchronize()
    return time.perf_counter()


def _bytes_in(values: Any) -> int:
    if isinstance(values, Tensor):
        return values.nbytes
    return sum(map(_bytes_in, values)) if isinstance(values, tuple | list) else 0


class Operator:
    """`function(run, *args)` allocates the outputs and launches the kernel, both through `run`."""

    def __init__(
        self,
        schema: str,
        function: Callable[..., Any],
        counts_as: str | Callable[..., Sequence[str]],
        flops: Callable[..., int] | None,
        stock: Callable[..., Any] | None,
    ) -> None:
        self.name = schema.partition("(")[0]
        self.function, self._flops, self._stock = function, flops, stock
        self._names = (lambda *args: (counts_as,)) if isinstance(counts_as, str) else counts_as
        self._differentiable: type[torch.autograd.Function] | None = None
        _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        _library.impl(self.name, self._run, "CPU")
        _library.impl(self.name, self._run, "CUDA")
        _library.impl(self.name, self._with_autograd, "Autograd")
        torch.library.register_fake(f"imbrex::{self.name}", self._run_shapes_only, lib=_library)
        self.op = getattr(torch.ops.imbrex, self.name).default

    def __call__(self, *args: Any) -> Any:
        # Dynamo wants the operator itself. Otherwise this saves a trip through the dispatcher.
        return self.op(*args) if torch.compiler.is_dynamo_compiling() else self._with_autograd(*args)

    def gradient(
        self, save: Callable[..., None], outputs: int = 1
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Decorates `backward(ctx, *douts)`, for which `save(ctx, results, *args)` keeps what it needs.

        Only the first `outputs` results are differentiable, and the gradients of all but one may be None.
        """

        def forward(ctx: Any, *args: Any) -> Any:
            results = self.constant(*args)
            save(ctx, results, *args)
            ctx.set_materialize_grads(False)
            if isinstance(results, tuple):
                ctx.mark_non_differentiable(*results[outputs:])
            return results

        def register(backward: Callable[..., Any]) -> Callable[..., Any]:
            def backward_if_needed(ctx: Any, *douts: Tensor | None) -> Any:
                if all(dout is None for dout in douts):
                    return (None,) * len(ctx.needs_input_grad)
                return backward(ctx, *douts[:outputs])

            members = {"forward": staticmethod(forward), "backward": staticmethod(backward_if_needed)}
            name = "Imbrex" + self.name.title().replace("_", "")
            self._differentiable = type(name, (torch.autograd.Function,), members)
            return backward

        return register

    def _with_autograd(self, *args: Any) -> Any:
        if self._stock is not None and (is_transforming() or _is_batched(args[0])):
            return self._through_stock("a transform is active", args)
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            return self.constant(*args)
        if self._differentiable is not None:
            return self._differentiable.apply(*args)
        return self._through_stock("a second derivative is wanted", args)

    def _through_stock(self, reason: str, args: tuple[Any, ...]) -> Any:
        if self._stock is None:
            raise RuntimeError(f"imbrex::{self.name} has no derivative")
        _profile.record_fallback(self._names(*args)[0], reason)
        return self._stock(*args)

    def constant(self, *args: Any) -> Any:
        """The result, which autograd knows nothing of."""
        with torch._C._AutoDispatchBelowAutograd():
            return self.op(*args)

    def _run(self, *args: Any) -> Any:
        first = _first_tensor(args)
        device = first.device
        if self._flops is not None:
            native.allow_high_precision(allows_high_precision(device))
        run = OnGpu(first) if is_gpu(device) else Run(first)
        if not _profile.active:
            return self.function(run, *args)
        native.take_precision_counts()
        start = clock(device)
        outputs = self.function(run, *args)
        seconds = clock(device) - start
        flops = self._flops(outputs, *args) if self._flops else 0
        effort = _profile.Effort(1, seconds, flops, _bytes_in((args, outputs)), *native.take_precision_counts())
        _profile.record_kernel(self._names(*args), effort)
        return outputs

    def _run_shapes_only(self, *args: Any) -> Any:
        return self.function(ShapesOnly(_first_tensor(args)), *args)


def _is_batched(gradient: Tensor) -> bool:
    """As `torch.autograd.grad(is_grads_batched=True)` makes them."""
    return bool(torch._C._functorch.is_legacy_batchedtensor(gradient))


def operator(
    schema: str,
    counts_as: str | Callable[..., Sequence[str]],
    *,
    flops: Callable[..., int] | None = None,
    stock: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], Operator]:
    """Registers the decorated function as `torch.ops.imbrex.NAME`.

    counts_as: its name in a profile, or a function of the arguments that gives the names of all it fuses.
    flops: a function of the outputs and the arguments. Without it, a profile shows bytes per second.
    stock: the same in differentiable stock calls, for every operator that a backward pass calls. Second
        derivatives and transforms go through it.
    """
    return lambda function: Operator(schema, function, counts_as, flops, stock)


def stock_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor | None], dout: Tensor
) -> tuple[Tensor | None, ...]:
    """The gradients of `function(*inputs)`, as a differentiable function of the inputs and of `dout`."""
    present = [index for index, tensor in enumerate(inputs) if tensor is not None]

    def of_present(*tensors: Tensor) -> Tensor:
        given = dict(zip(present, tensors, strict=True))
        return function(*map(given.get, range(len(inputs))))

    if torch._C._are_functorch_transforms_active():
        gradients = torch.func.vjp(of_present, *(inputs[index] for index in present))[1](dout)
    else:
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases, so that an input that is passed twice gets each of its gradients once.
            aliases = [
                t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in inputs if t is not None
            ]
            gradients = torch.autograd.grad(of_present(*aliases), aliases, dout, create_graph=differentiable)
    return tuple(map(dict(zip(present, gradients, strict=True)).get, range(len(inputs))))
