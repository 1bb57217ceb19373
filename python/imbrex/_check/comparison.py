"""Runs training steps of one model on one batch, on stock PyTorch and with any options of `optimize`."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from imbrex._eager.options import options_of
from imbrex._optimize import optimize, restore
from imbrex._runtime.precision import matmul_precision

# These bound the error of the worst parameter's gradient against stock's in float32. Two correct float32 runs of a deep
# model differ by up to about 1e-4.
TOLERANCES = {"highest": 1e-3, "high": 2e-2, "bf16": 5e-2, "int8": 0.25}

Loss = Callable[[Any], Tensor]


def own_loss(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError(
            "check: the model returned no loss. Put labels into the batch, or pass loss=lambda output: ..."
        )
    return loss


def with_same_parameters(model: nn.Module) -> Any:
    """Copies the modules and shares their tensors, which costs no memory."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def precision_to_check(model: nn.Module, precision: str | None) -> str | None:
    """Returns the precision that was asked for, or else the model's own."""
    if precision is None and (options := options_of(model)) is not None and options.precision in TOLERANCES:
        return options.precision
    if precision is not None and precision not in TOLERANCES:
        raise ValueError(f"check: precision must be one of {', '.join(TOLERANCES)}, but is {precision!r}")
    return precision


def options_for(precision: str | None) -> dict[str, Any]:
    """Returns the options of `optimize` for a precision. "bf16" needs none, since it means autocast."""
    return {} if precision in (None, "bf16") else {"precision": precision}


def require_cpu(model: nn.Module) -> None:
    if not all(parameter.is_cpu for parameter in model.parameters()):
        raise ValueError("check: the model must be on the CPU, where its time and memory are measured")


def call(model: nn.Module, batch: Any) -> Any:
    """Calls a model on a mapping of keyword arguments, a tuple of positional ones, or its only argument."""
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _norms(got: Tensor | None, expected: Tensor | None) -> list[float]:
    """Returns the norms of the error and of `expected`. It widens a piece at a time, since a gradient may be huge."""
    pair = (torch.zeros(()) if tensor is None else tensor.detach().to_dense().cpu() for tensor in (got, expected))
    pieces = (tensor.flatten().split(1 << 22) for tensor in torch.broadcast_tensors(*pair))
    norms = [
        [float((ours.double() - stock.double()).norm()), float(stock.double().norm())]
        for ours, stock in zip(*pieces, strict=True)
    ]
    return [math.hypot(*column) for column in zip(*norms, strict=True)]


def relative_error(ours: Sequence[Tensor | None], stock: Sequence[Tensor | None]) -> float:
    """Returns the relative error of the worst tensor.

    A small tensor may be all rounding, so its error is measured against at least a hundredth of the norm of them all.
    """
    norms = [_norms(got, expected) for got, expected in zip(ours, stock, strict=True)]
    errors, sizes = torch.tensor(norms, dtype=torch.float64).unbind(1)
    return float((errors / sizes.clamp(min=sizes.norm() / 100)).where(errors != 0, 0).max())


class Comparison:
    """Compares optimised copies of a model with the model itself. Take its steps inside `running`.

    It takes the model over: it undoes `optimize`, and changes the mode and the gradients. The copies share its weights.
    """

    def __init__(self, model: nn.Module, batch: Any, loss: Loss, precision: str | None) -> None:
        precision = precision_to_check(model, precision)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise ValueError("check: the model has no parameters to train")
        require_cpu(model)
        self.stock, self.precision = restore(model), precision
        self.tolerance = TOLERANCES[precision or "highest"]
        self.stock_errors = 0.0, 0.0  # Stock has errors of its own under autocast.
        self._batch, self._loss = batch, loss
        self._expected: list[Tensor | None] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.timing():
            self._expected = self._without_dropout(self.stock, autocasts=False)
            if self._expected[0] is not None and not self._expected[0].isfinite():
                raise ValueError(f"check: stock's own loss on this batch is {self._expected[0].item()}")
            if self.precision == "bf16":  # Some models lose far more to bfloat16 than others, in stock too.
                self.stock_errors = self.errors(self.stock)
                self.tolerance = max(self.tolerance, *(2 * error for error in self.stock_errors))
            yield
            self._expected = []

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Takes the place of `running` for steps whose errors are not asked for."""
        in_float32 = matmul_precision("highest") if self.precision else nullcontext()
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), in_float32:
            yield

    @property
    def padding(self) -> float | None:
        mask = self._batch.get("attention_mask") if isinstance(self._batch, Mapping) else None
        return float((mask == 0).double().mean()) if isinstance(mask, Tensor) and mask.dim() == 2 else None

    @property
    def options(self) -> dict[str, Any]:
        """Returns the options that every optimised copy gets."""
        return options_for(self.precision)

    def optimized(self, options: dict[str, Any]) -> nn.Module:
        """Returns a copy that is traced at once or never, since tracing must not begin in a step that is timed."""
        options = {"compile": False, **options}
        return optimize(with_same_parameters(self.stock), **options)  # type: ignore[no-any-return]

    def errors(self, model: nn.Module) -> tuple[float, float]:
        """Returns the relative errors of the loss and of the gradients."""
        got = self._without_dropout(model)
        return relative_error(got[:1], self._expected[:1]), relative_error(got[1:], self._expected[1:])

    def seconds(self, model: nn.Module) -> float:
        """Times one step in training mode, and leaves no gradients behind."""
        model.train().zero_grad()
        start = time.perf_counter()
        self._step(model, autocasts=True)
        model.zero_grad()
        return time.perf_counter() - start

    def _without_dropout(self, model: nn.Module, autocasts: bool = True) -> list[Tensor | None]:
        """Returns the loss and the gradients with dropout off, since imbrex draws other masks than stock."""
        for module in model.eval().modules():
            if (options := options_of(module)) is not None and options.defers_logits:
                module.training = True  # The loss is fused only in training mode.
        model.zero_grad()
        torch.manual_seed(0)
        return [self._step(model, autocasts), *(parameter.grad for parameter in model.parameters())]

    def forward(self, model: nn.Module, autocasts: bool = True) -> Tensor:
        """Returns the loss, with its graph."""
        with torch.autocast("cpu", torch.bfloat16) if autocasts and self.precision == "bf16" else nullcontext():
            return self._loss(call(model, self._batch))

    def _step(self, model: nn.Module, autocasts: bool) -> Tensor:
        value = self.forward(model, autocasts)
        torch.autograd.backward(value, inputs=[weight for weight in model.parameters() if weight.requires_grad])
        return value.detach()
