"""Compares a training step on imbrex with the same step on stock PyTorch."""

import copy
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from imbrex._eager.options import options_of
from imbrex._optimize import optimize, restore
from imbrex._runtime.precision import matmul_precision
from imbrex._tools.profile import Profile, profile
from imbrex._tools.resident import peak_growth

# For the worst parameter's gradient, against stock's in float32. Two correct float32 runs of a deep model differ by up
# to about 1e-4.
TOLERANCES = {"highest": 1e-3, "high": 2e-2, "bf16": 5e-2, "int8": 0.25}


@dataclass(frozen=True)
class Report:
    """Errors are relative to stock's results, and the gradients' is that of the worst parameter.

    Memory is a step's peak beyond the weights, or None if unknown."""

    loss_error: float
    gradient_error: float
    seconds: float
    stock_seconds: float
    memory_bytes: int | None
    stock_memory_bytes: int | None
    padding: float | None  # the share of positions that `attention_mask` hides
    remainder: float  # the share of imbrex's step that is spent outside its kernels
    profile: Profile
    tolerance: float = TOLERANCES["highest"]

    @property
    def agrees(self) -> bool:
        return self.loss_error <= self.tolerance and self.gradient_error <= self.tolerance

    @property
    def amdahl_bound(self) -> float:
        """The speed-up over stock if imbrex's kernels took no time at all."""
        return self.stock_seconds / (self.seconds * self.remainder)

    def __str__(self) -> str:
        def megabytes(count: int | None) -> str:
            return "unknown" if count is None else f"{count / 2**20:,.0f} MB"

        verdict = "the results agree, within" if self.agrees else "THE RESULTS DISAGREE, by more than"
        speedup = self.stock_seconds / self.seconds
        facts = {
            "gradient error": f"{self.gradient_error:.1e}, and {self.loss_error:.1e} in the loss: "
            f"{verdict} {self.tolerance:.2g}",
            "step time": f"{self.seconds * 1e3:,.1f} ms, stock {self.stock_seconds * 1e3:,.1f} ms: {speedup:.2f}x",
            "peak memory": f"{megabytes(self.memory_bytes)}, stock {megabytes(self.stock_memory_bytes)}",
            "padding": "no attention mask" if self.padding is None else f"{self.padding:.0%} of the positions",
            "Amdahl bound": f"{self.amdahl_bound:.1f}x, since {self.remainder:.0%} of the step is outside the kernels",
        }
        return "\n".join([*(f"{name:15} {fact}" for name, fact in facts.items()), "", str(self.profile)])


def _own_loss(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError(
            "check: the model returned no loss. Put labels into the batch, or pass loss=lambda output: ..."
        )
    return loss


def _relative_error(ours: list[Tensor | None], stock: list[Tensor | None]) -> float:
    """Of the worst tensor. A small one may be all rounding, so it is measured against a hundredth of the whole."""
    norms = []
    for pair in zip(ours, stock, strict=True):
        got, expected = (torch.zeros(()) if t is None else t.detach().to_dense().cpu().double() for t in pair)
        norms.append([float((got - expected).norm()), float(expected.norm())])
    errors, sizes = torch.tensor(norms, dtype=torch.float64).unbind(1)
    return float((errors / sizes.clamp(min=sizes.norm() / 100)).where(errors != 0, 0).max())


def _padding(batch: Any) -> float | None:
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    return float((mask == 0).double().mean()) if isinstance(mask, Tensor) and mask.dim() == 2 else None


def _without_dropout(model: nn.Module, step: Callable[[], Tensor]) -> list[Tensor | None]:
    """The loss and the gradients. imbrex draws other masks than stock, so only these can be compared."""
    model.eval()
    torch.manual_seed(0)
    return [step(), *(parameter.grad for parameter in model.parameters())]


def _errors(got: list[Tensor | None], expected: list[Tensor | None]) -> tuple[float, float]:
    """Of the loss, and of the gradients."""
    return _relative_error(got[:1], expected[:1]), _relative_error(got[1:], expected[1:])


def check(
    model: nn.Module, batch: Any, loss: Callable[[Any], Tensor] = _own_loss, *, precision: str | None = None
) -> Report:
    """Runs forward and backward passes on a copy of `model`, with and without imbrex. Print the result.

    `batch` is a mapping of keyword arguments, a tuple of positional ones, or the only argument. `loss` takes
    the model's output, and by default is its `loss`. `precision` is "highest", "high" or "int8", as for `optimize`,
    or "bf16" for autocast, under which stock is then timed too. By default it is the model's own, and
    otherwise both sides follow PyTorch's switch.
    """
    if precision is None and (options := options_of(model)) is not None and options.precision in TOLERANCES:
        precision = options.precision
    if precision is not None and precision not in TOLERANCES:
        raise ValueError(f"check: precision must be one of {', '.join(TOLERANCES)}, but is {precision!r}")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("check: the model has no parameters to train")
    if not all(parameter.is_cpu for parameter in model.parameters()):
        raise ValueError("check: the model must be on the CPU, where its time and memory are measured")
    model = copy.deepcopy(model)
    args, kwargs = (
        ((), batch) if isinstance(batch, Mapping) else (batch if isinstance(batch, tuple | list) else (batch,), {})
    )

    is_bf16, tolerance = precision == "bf16", TOLERANCES[precision or "highest"]

    def step(autocasts: bool = is_bf16) -> Tensor:
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16) if autocasts else nullcontext():
            value = loss(model(*args, **kwargs))
        torch.autograd.backward(
            value, inputs=[parameter for parameter in model.parameters() if parameter.requires_grad]
        )
        return value.detach()

    def timed_step() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    def measure() -> tuple[int | None, float]:
        model.train().zero_grad()
        return peak_growth(step), min(timed_step(), timed_step())

    in_float32 = matmul_precision("highest") if precision else nullcontext()
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), in_float32:
        expected = _without_dropout(restore(model), lambda: step(autocasts=False))
        if expected[0] is not None and not expected[0].isfinite():
            raise ValueError(f"check: stock's own loss on this batch is {expected[0].item()}")
        if is_bf16:  # some models lose far more to it than others, in stock too
            tolerance = max(tolerance, *(2 * error for error in _errors(_without_dropout(model, step), expected)))
        errors = _errors(_without_dropout(optimize(model, precision=None if is_bf16 else precision), step), expected)
        del expected
        memory, seconds = measure()
        with profile() as record:
            profiled_seconds = timed_step()
        restore(model)
        stock_memory, stock_seconds = measure()
    remainder = 1 - record.seconds / profiled_seconds
    return Report(*errors, seconds, stock_seconds, memory, stock_memory, _padding(batch), remainder, record, tolerance)
