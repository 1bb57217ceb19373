"""Defers a model's logits, which are computed only if something other than their cross-entropy wants them.

An output layer returns a tensor that only remembers the layer's arguments. Reshaping it or cutting its rows
is done to the layer's input instead, and a bias is added to the layer's. A scale, a soft cap or a log-softmax is only
noted. Its cross-entropy, and each token's log-probability, come from `linear_cross_entropy`. Any other use computes the
real logits, unless the weights may have changed since: then it is an error.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_post_hook

from imbrex import _torch_compat as compat
from imbrex._dispatch.eligibility import FLOATS, autocast, mismatch, unsupported_reason
from imbrex._dispatch.operator import ImbrexFunction, stock_gradients
from imbrex._dispatch.routes import call_routed
from imbrex._eager.options import ModelState, Options
from imbrex._fused_loss.logit_forms import ADDING, REDUCING, Form, Reductions
from imbrex._fused_loss.output_layer import for_kernels, gradients_of, logits_of, snapshot
from imbrex._ops.loss import try_linear_cross_entropy
from imbrex._runtime import precision
from imbrex._runtime.calls import DESCRIBING, only_waits
from imbrex._runtime.counters import record_fallback
from imbrex._runtime.linear_precision import linear_precision
from imbrex._runtime.modes import OwnMode, OwnTensor, below_observer, callers_modes
from imbrex._runtime.native import native
from imbrex._runtime.steps import pushing, setting


def _for_each_token(name: str) -> str:
    """Returns the precision for logits that are read token by token.

    int8 rounds a chunk of rows otherwise than the whole. DPO subtracts a plain layer's log-probabilities from a fused
    loss's, and would see that difference as a reward.
    """
    return "high" if name == "int8" else name


class _Layer:
    """Remembers one call of the output layer. All the lazy logits that derive from its result share it."""

    def __init__(self, model: ModelState, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.model, self.arguments = model, (input, weight, bias)
        self.precision = linear_precision(input, has_fp8=False)
        self.versions = self._versions()
        self.is_stale = self.has_fused_loss = False
        self.derived: list[weakref.ref[LazyLogits]] = []
        _watch(self)

    def _versions(self) -> list[tuple[object, ...]]:
        """Describes the arguments. `weight.data = ...` keeps a version, and so does FSDP as it frees a storage."""
        with compat.without_overrides():
            return [
                (compat.version_of(t), StorageWeakRef(storage), storage.nbytes(), t.storage_offset(), t.stride())
                for t in map(for_kernels, self.arguments)  # type: ignore[arg-type]
                if t is not None and (storage := t.untyped_storage()) is not None
            ]

    def check(self) -> None:
        if self.is_stale or self.versions != self._versions():
            raise RuntimeError(
                "These logits were never computed, because of imbrex.optimize(fuse_loss=True), and the weights may "
                "have changed since. Use them before backward(), call model.eval(), or leave fuse_loss out."
            )

    def expire(self) -> None:
        self.is_stale = True

    def compute(self, use: Any) -> None:
        """Computes all the derived logits at once, so that they are views or copies of each other as in stock."""
        self.check()
        name = getattr(use, "__name__", str(use))
        self.model.warn_once(f"fuse_loss saves no memory here: all the logits are computed, since `{name}` uses them")
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.arguments[0].device.type, enabled=False),
        ):
            logits = logits_of(*self.arguments, _for_each_token(self.precision))
            real: dict[int, Tensor] = {}
            for reference in self.derived:  # Parents come first, and their children keep them alive.
                if (lazy := reference()) is not None:
                    parent = logits if lazy.parent is None else real[id(lazy.parent)]
                    lazy.result = real[id(lazy)] = lazy.derive(parent)


_layers: weakref.WeakSet[_Layer] = weakref.WeakSet()
_step_hook: list[Any] = []


def _expire_updated(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if layers := [layer for layer in _layers if not layer.is_stale]:
        updated = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for layer in layers:
            if any(
                id(tensor) in updated or id(compat.base_of(tensor)) in updated
                for tensor in layer.arguments
                if tensor is not None
            ):
                layer.expire()


def _watch(layer: _Layer) -> None:
    """Makes the layer expire at an optimiser's step, since fused optimisers change a weight without a new version."""
    if not _step_hook:
        _step_hook.append(register_optimizer_step_post_hook(_expire_updated))
    _layers.add(layer)


_ASKING_FOR_GRADIENTS = {
    Tensor.register_hook,
    Tensor.retain_grad,
    Tensor.backward,
    torch.autograd.grad,
    torch.autograd.backward,
}
_RESHAPING = {
    Tensor.view,
    Tensor.reshape,
    torch.reshape,
    Tensor.flatten,
    torch.flatten,
    Tensor.squeeze,
    Tensor.unsqueeze,
}


class LazyLogits(OwnTensor):
    layer: _Layer
    input: Tensor  # It is the layer's input, reshaped to these logits' leading axes.
    bias: Tensor | None  # It is the layer's own, or in float32 the sum of that and those that were added.
    form: Form
    reductions: Reductions
    parent: "LazyLogits | None"
    derive: Callable[[Tensor], Tensor]  # It makes these logits out of the parent's.
    outline: Tensor  # This meta tensor has their shape, strides and type.
    result: Tensor | None  # It holds their values once they are computed.
    link: Any  # It is their autograd node, unless an autograd.Function has since changed them in place.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in ADDING and len(args) == 2 and not kwargs and _is_plain(args[0]):
            args = args[::-1]
        first = args[0] if args else None
        with compat.without_subclass_overrides():
            if isinstance(first, cls) and first.result is None:
                if func in DESCRIBING or only_waits(func, args):
                    return func(*args, **kwargs)
                if (result := first._without_computing(func, args[1:], kwargs)) is not None:
                    return result
            if func in _ASKING_FOR_GRADIENTS:
                compat.tree_map_only(
                    cls, cls._check_has_gradient, (first, kwargs) if func is Tensor.backward else (args, kwargs)
                )
            args, kwargs = compat.tree_map_only(cls, lambda lazy: lazy._computed(func), (args, kwargs))
        return call_routed(func, *args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = compat.tree_map_only(cls, lambda lazy: lazy._result_for(func).detach(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def _check_has_gradient(self) -> None:
        if self.layer.has_fused_loss:
            raise RuntimeError(
                "These logits get no gradient from their loss, because of imbrex.optimize(fuse_loss=True). Ask for it "
                "before the loss is computed, or leave fuse_loss out."
            )

    def _result_for(self, use: Any) -> Tensor:
        if self.result is None:
            self.layer.compute(use)
        assert self.result is not None
        return self.result

    def _computed(self, use: Any) -> Tensor:
        values = self._result_for(use)
        if self.grad_fn is not self.link and torch.is_grad_enabled():
            if sum(reference() is not None for reference in self.layer.derived) > 1:
                raise RuntimeError(
                    "Under fuse_loss, an autograd.Function cannot change logits in place if they have views"
                )
            self.link, self.result = self.grad_fn, _Unlink.apply(self, values.detach())
        return self._result_for(use)

    def _without_computing(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled() or self.grad_fn is not self.link:
            return None
        if func is F.cross_entropy and self.dim() == 2 and self.form.of_log_softmax in (None, 1):
            return self._loss(self.dtype == torch.float32, *args, **kwargs)
        if func in REDUCING and self.dim() > 1:
            self.layer.check()
            result = self.reductions.reduce(partial(self._loss, True), func, args, kwargs)
            return None if result is None else result.to(kwargs.get("dtype") or self.dtype)
        if func in (Tensor.unbind, torch.unbind) and self.dim() > 2 and (*args, *kwargs.values()) in ((), (0,)):
            return tuple(self._without_computing(Tensor.__getitem__, (row,), {}) for row in range(len(self.outline)))
        if func in ADDING and len(args) == 1 and not kwargs:
            return self._plus_bias(*args)
        if (form := self.form.after(func, args, kwargs, self.dim())) is not None:
            outline = func(self.outline, *args, **kwargs)
            return _defer(self.layer, self.input, outline, self, lambda parent: func(parent, *args, **kwargs), form)
        if func is Tensor.float or (func is Tensor.to and not kwargs and _is_no_conversion(args, self.device)):
            if self.dtype == torch.float32 or not (func is Tensor.float or torch.float32 in args):
                return self
            return _defer(self.layer, self.input, self.outline.float(), self, Tensor.float)
        if not (
            func in _RESHAPING or func is Tensor.contiguous or (func is Tensor.__getitem__ and self._cuts_rows(*args))
        ):
            return None
        outline = func(self.outline, *args, **kwargs)
        if outline.shape[-1:] != self.shape[-1:] or outline.dtype != self.dtype:
            return None
        if func is Tensor.__getitem__:
            input = self.input[args[0]]
        else:
            input = self.input.reshape(*outline.shape[:-1], self.input.shape[-1])
        return _defer(self.layer, input, outline, self, lambda parent: func(parent, *args, **kwargs))

    def _plus_bias(self, added: Any) -> Tensor | None:
        """Returns lazy logits, if `added` has one number for each class and no cap or log-softmax comes before it."""
        if not _is_plain(added) or added.dtype not in FLOATS or unsupported_reason(self.input, added):
            return None
        is_row = added.dim() <= self.dim() and added.shape[-1:] == self.shape[-1:] == (added.numel(),)
        if not is_row or self.form != Form(self.form.scale):
            return None
        if not 1e-6 < abs(self.form.scale) < 1e6:  # The bias is divided by it, and could overflow or underflow.
            return None
        added = added.clone()  # Stock would have read it now, so a later change must not show.
        bias = added.reshape(-1).float() / self.form.scale + (0 if self.bias is None else self.bias)
        outline = self.outline + torch.empty(added.shape, dtype=added.dtype, device="meta")
        return _defer(self.layer, self.input, outline, self, lambda parent: parent + added, bias=bias)

    def _cuts_rows(self, index: Any) -> bool:
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part is Ellipsis or type(part) in (int, slice) for part in parts):
            return False
        reaches_classes = len(parts) >= self.dim() or any(part is Ellipsis for part in parts)
        return not reaches_classes or parts[-1] is Ellipsis or parts[-1] == slice(None)

    def _loss(self, in_float32: bool, /, *args: Any, **kwargs: Any) -> Tensor | None:
        self.layer.check()
        layer, soft_cap = self.form.for_kernel(self.input, for_kernels(self.layer.arguments[1]), self.bias)
        name = _for_each_token(self.layer.precision) if kwargs.get("reduction") == "none" else self.layer.precision
        steps = [setting(precision.of_thread, "of_module", name)]
        options = {"in_float32": in_float32, "soft_cap": soft_cap, "keeps_bias_type": True, **kwargs}
        loss = native.call_between(steps, try_linear_cross_entropy, (layer, *args), options)
        if isinstance(loss, str):
            record_fallback("linear_cross_entropy", loss)
            return None
        self.layer.has_fused_loss = True
        if loss.grad_fn is not None:
            loss.grad_fn.register_hook(_expiring(self.layer))
        return loss  # type: ignore[no-any-return]


def _expiring(layer: _Layer) -> Callable[..., None]:
    """Returns a hook that expires the layer. Once there are gradients, anything may update the weights unseen."""
    reference = weakref.ref(layer)
    return lambda *_: None if (alive := reference()) is None else alive.expire()


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter)


def _is_no_conversion(args: Any, device: torch.device) -> bool:
    return all(
        arg is torch.float32 or (isinstance(arg, str | torch.device) and str(arg) == str(device)) for arg in args
    )


class _Unlink(ImbrexFunction):
    """Gives the values of lazy logits the autograd history that the logits have."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
        return dout, None


class _Link(ImbrexFunction):
    """Gives lazy logits a place in the graph, for whatever reaches them without `__torch_function__`."""

    @staticmethod
    def forward(ctx: Any, outline: Tensor, form: Form, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.form = form
        ctx.save_for_backward(input, weight, bias)
        ctx.set_materialize_grads(False)
        logits: Tensor = compat.make_wrapper_subclass(
            LazyLogits, outline.shape, dtype=outline.dtype, device=input.device
        )
        return logits

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None) -> Any:
        if dout is None:
            return (None,) * 5
        (input, weight, bias), (_, _, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
        dout = dout.to(input.dtype)
        if ctx.form != Form():
            (dout,) = stock_gradients(ctx.form.of, [logits_of(input, weight, bias, "")], dout)
        assert dout is not None
        return None, None, *gradients_of(dout, input, weight, wanted)


def _defer(
    layer: _Layer,
    input: Tensor,
    outline: Tensor,
    parent: LazyLogits | None,
    derive: Callable[[Tensor], Tensor],
    form: Form | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Makes lazy logits. They have the parent's form and bias, unless these are given."""
    if bias is None:
        bias = layer.arguments[2] if parent is None else parent.bias
    form = form or (Form() if parent is None else parent.form)
    logits: LazyLogits = _Link.apply(outline, form, input, layer.arguments[1], bias)
    logits.form, logits.bias, logits.reductions = form, bias, Reductions(form, (input, layer.arguments[1], bias))
    logits.layer, logits.input, logits.outline, logits.parent, logits.derive = layer, input, outline, parent, derive
    logits.result = None
    with compat.without_subclass_overrides():
        logits.link = logits.grad_fn
    layer.derived.append(weakref.ref(logits))
    return logits


class _Deferring(OwnMode):
    """Makes `linear` return lazy logits."""

    def __init__(self, model: ModelState) -> None:
        super().__init__()
        self.model = model

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3:
            input, weight, bias = args = autocast(*args)
            if (quantized := snapshot(weight, input.dtype)) is not None:
                weight = quantized
            operands = input, weight if quantized is None else for_kernels(quantized), bias
            reason = unsupported_reason(*operands, family="gemm") or mismatch(*operands)
            if not reason and input.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1]):
                outline = torch.empty(*input.shape[:-1], len(weight), dtype=input.dtype, device="meta")
                input = input.view_as(input)  # To hold the input itself would look like keeping it for a later read.
                return _defer(_Layer(self.model, input, weight, bias), input, outline, None, lambda logits: logits)
            if reason:
                self.model.warn_once(f"fuse_loss has no effect: {reason}")
                record_fallback("linear_cross_entropy", reason)
        return func(*args, **(kwargs or {}))


def _call_for_each_token(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    steps = [setting(precision.of_thread, "of_module", _for_each_token(precision.current_precision()))]
    return native.call_between(steps, call, args, kwargs)


def deferring(module: nn.Module, options: Options, call: Callable[..., Any], is_compiling: bool) -> Callable[..., Any]:
    """Returns the call of a module. That of an output layer in training now gives lazy logits, if it can."""
    is_training = module.training and torch.is_grad_enabled()
    if options.defers_logits and not (is_training or is_compiling):
        return partial(_call_for_each_token, call)
    if not (options.defers_logits or options.fuses_loss) or not is_training:
        return call
    if is_compiling:
        reason = "under torch.compile. Use optimize(model, compile=True) instead"
    elif not options.defers_logits:
        return call
    elif compat.has_forward_hooks(module):
        reason = "on an output layer that has a forward hook, as when it is sharded by itself"
    elif callers_modes():
        reason = "under a TorchFunctionMode, which has to see the logits"
    else:
        take_off, put_back = below_observer()  # It has to see the layer's call before that is deferred.
        steps = [*take_off, pushing(_Deferring(options.model)), *put_back]
        return lambda *args, **kwargs: native.call_between(steps, call, args, kwargs)
    options.model.warn_once(f"fuse_loss has no effect {reason}")
    return call
