"""Expresses what trainers compute from logits by the output layer's arguments and its fused cross-entropy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_NO_CLASS = -(1 << 62)

ADDING = {Tensor.add, Tensor.__add__, Tensor.__radd__, torch.add}
_TIMES = {Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul}
_OVER = {Tensor.div, Tensor.__truediv__, torch.div}
_NEGATING = {Tensor.neg, Tensor.__neg__, torch.neg}
_TANH = {Tensor.tanh, torch.tanh, F.tanh}
_LOG_SOFTMAX = {Tensor.log_softmax, torch.log_softmax, F.log_softmax}

_GATHER = {Tensor.gather, torch.gather}
_LOGSUMEXP = {Tensor.logsumexp, torch.logsumexp}
_SUM, _MEAN = {Tensor.sum, torch.sum}, {Tensor.mean, torch.mean}
REDUCING = _GATHER | _LOGSUMEXP | _SUM | _MEAN


class Form(NamedTuple):
    """Says how logits follow from the layer's result z: they are `scale * z`, or `cap * tanh(scale * z)`."""

    scale: float = 1
    cap: float | None = None
    of_log_softmax: float | None = None  # If it is set, the tensor is this multiple of the logits' log-softmax.

    def of(self, z: Tensor) -> Tensor:
        logits = z * self.scale if self.cap is None else (z * self.scale).tanh() * self.cap
        return logits if self.of_log_softmax is None else logits.log_softmax(-1) * self.of_log_softmax

    def times(self, factor: float) -> "Form":
        last = next(name for name in reversed(self._fields) if getattr(self, name) is not None)
        return self._replace(**{last: getattr(self, last) * factor})

    def after(self, func: Any, args: Any, options: dict[str, Any], rank: int) -> "Form | None":
        """Returns the form of `func(tensor, *args, **options)`, or None if no form describes that."""
        if func in _LOG_SOFTMAX and self.of_log_softmax is None:
            dim, types = args[0] if args else options.get("dim"), (*args[1:], options.get("dtype"))
            is_plain = dim in (-1, rank - 1) and all(each in (None, torch.float32) for each in types)
            return self._replace(of_log_softmax=1) if is_plain else None
        if options:
            return None
        if func in _TANH and self[1:] == (None, None):
            return self._replace(cap=1)
        if func in _NEGATING:
            return self.times(-1)
        if (func in _TIMES or func in _OVER) and len(args) == 1 and type(args[0]) in (int, float):
            return self.times(args[0] if func in _TIMES else 1 / args[0]) if 1e-6 < abs(args[0]) < 1e6 else None
        return None

    def for_kernel(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[tuple[Any, ...], float]:
        """Returns the layer's arguments with the scale folded in, and the soft cap for the fused loss."""
        if (factor := self.scale * (self.cap or 1)) != 1:
            input, bias = input * factor, None if bias is None else bias * factor
        return (input, weight, bias), abs(self.cap or 0)


class Reductions:
    """Reduces one tensor of logits over its classes. `fused_loss(target, **options)` is None if it has no kernel."""

    def __init__(self, form: Form, layer: tuple[Any, ...]) -> None:
        self.form, self.layer = form, layer
        self._known: tuple[Tensor, Tensor] | None = None  # It holds a class for each row, and that class's loss.

    def reduce(self, fused_loss: Callable[..., Tensor | None], func: Any, args: Any, options: dict[str, Any]) -> Any:
        """Returns `func(tensor, *args, **options)` in float32, or None if that needs the logits themselves."""
        names = ("dim", "index") if func in _GATHER else ("dim", "keepdim")
        given = dict(zip(names, args, strict=False)) | options
        rows, factor = self.layer[0].shape[:-1], self.form.of_log_softmax
        if len(args) > 2 or given.keys() - {*names, "dtype"} or given.get("dtype") not in (None, torch.float32):
            return None
        if given.get("dim") not in (-1, len(rows)) or type(given["dim"]) is not int:
            return None
        with torch.autocast(self.layer[0].device.type, enabled=False):
            if func in _GATHER:
                index = given.get("index")
                if type(index) is not Tensor or index.shape != (*rows, 1) or index.dtype != torch.int64:
                    return None
                result = (
                    self._logit(index[..., 0]) if factor is None else self._log_probability(fused_loss, index[..., 0])
                )
            elif func in _LOGSUMEXP:
                result = self._log_sum(fused_loss) if factor is None else None
            else:
                result = None if factor is None else self._mean_log_probability(fused_loss)
                factor = (factor or 1) * (len(self.layer[1]) if func in _SUM else 1)
        if result is None:
            return None
        result = result * (factor or 1)  # The product is also a new tensor, which the caller may edit.
        return result.unsqueeze(-1) if func in _GATHER or given.get("keepdim") else result

    def _logit(self, index: Tensor) -> Tensor:
        input, weight, bias = self.layer
        z = (input.float() * F.embedding(index, weight)).sum(-1) + (0 if bias is None else bias[index])
        return self.form._replace(of_log_softmax=None).of(z)

    def _log_probability(self, fused_loss: Callable[..., Tensor | None], index: Tensor) -> Tensor | None:
        index = index.clone()
        if (loss := fused_loss(index, ignore_index=_NO_CLASS, reduction="none")) is None:
            return None
        self._known = index, loss
        return -loss

    def _any_class(self) -> Tensor:
        """Returns a class for each row. It has the largest bias, since a bias may rule others out."""
        input, _, bias = self.layer
        classes: Tensor = input.new_zeros(input.shape[:-1], dtype=torch.int64)
        return classes if bias is None else classes + (bias * self.form.scale).argmax()

    def _log_sum(self, fused_loss: Callable[..., Tensor | None]) -> Tensor | None:
        """Returns each row's log-sum-exp, which is any class's logit plus that class's loss."""
        if self._known is None:
            self._log_probability(fused_loss, self._any_class())
        return None if self._known is None else self._logit(self._known[0]) + self._known[1]

    def _mean_log_probability(self, fused_loss: Callable[..., Tensor | None]) -> Tensor | None:
        if self.form.cap is not None:
            loss = fused_loss(self._any_class(), reduction="none", label_smoothing=1.0)
            return None if loss is None else -loss
        if (log_sum := self._log_sum(fused_loss)) is None:
            return None
        input, weight, bias = self.layer  # The mean logit needs only the mean of the weight's rows.
        mean = (input.float() * weight.mean(0, dtype=torch.float32)).sum(-1) + (
            0 if bias is None else bias.float().mean()
        )
        return mean * self.form.scale - log_sum  # type: ignore[no-any-return]
