"""Compares a training step on imbrex with the same step on stock PyTorch."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, overload

from torch import nn

from imbrex._check.comparison import TOLERANCES, Comparison, Loss, own_loss, require_cpu
from imbrex._check.inference import InferenceComparison, InferenceReport
from imbrex._check.memory import peak_growth
from imbrex._profile.report import Profile, profile


@dataclass(frozen=True)
class Report:
    """Holds the outcome of `check`.

    Errors are relative to stock's results, and the gradients' is that of the worst parameter. Memory is a step's peak
    beyond the weights.
    """

    loss_error: float
    gradient_error: float
    seconds: float
    stock_seconds: float
    memory_bytes: int
    stock_memory_bytes: int
    padding: float | None  # It is the share of positions that `attention_mask` hides.
    remainder: float  # It is the share of imbrex's step that is spent outside its kernels.
    profile: Profile
    tolerance: float = TOLERANCES["highest"]

    @property
    def agrees(self) -> bool:
        return self.loss_error <= self.tolerance and self.gradient_error <= self.tolerance

    @property
    def amdahl_bound(self) -> float:
        """Returns the speed-up over stock if imbrex's kernels took no time at all."""
        return self.stock_seconds / (self.seconds * self.remainder)

    def __str__(self) -> str:
        def megabytes(count: int) -> str:
            return f"{count / 2**20:,.0f} MB"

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


def report_of(
    comparison: Comparison,
    model: nn.Module,
    errors: tuple[float, float],
    seconds: tuple[float, float],
    memory: tuple[int, int],
) -> Report:
    """Takes one more step for the profile, and builds the report. `seconds` and `memory` are ours, then stock's."""
    with profile() as record:
        whole = comparison.seconds(model)
    remainder = 1 - record.seconds / whole
    return Report(*errors, *seconds, *memory, comparison.padding, remainder, record, comparison.tolerance)


@overload
def check(
    model: nn.Module, batch: Any, loss: Loss = ..., *, precision: str | None = ..., inference: Literal[False] = ...
) -> Report: ...
@overload
def check(
    model: nn.Module, batch: Any, *, precision: str | None = ..., inference: Literal[True]
) -> InferenceReport: ...
def check(
    model: nn.Module, batch: Any, loss: Loss = own_loss, *, precision: str | None = None, inference: bool = False
) -> Report | InferenceReport:
    """Runs forward and backward passes on a copy of `model`, with and without imbrex. Print the result.

    `batch` is a mapping of keyword arguments, a tuple of positional ones, or the only argument. `loss` takes
    the model's output, and by default is its `loss`. `precision` is "highest", "high" or "int8", as for `optimize`,
    or "bf16" for autocast, under which stock is then timed too. By default it is the model's own, and
    otherwise both sides follow PyTorch's switch.

    With `inference=True` there is no backward pass. A model that can generate continues the prompts in `batch`, which
    holds arguments of `generate`. Any other model is called on `batch`, and its outputs are compared.
    """
    if not isinstance(inference, bool):
        raise TypeError(f"check: inference must be True or False, but is {inference!r}")
    if inference:
        if loss is not own_loss:
            raise ValueError("check: inference=True compares the model's outputs, and takes no loss")
        return InferenceComparison(model, batch, precision).reports()[0]
    require_cpu(model)
    comparison = Comparison(copy.deepcopy(model), batch, loss, precision)
    with comparison.running():
        models = comparison.optimized(comparison.options), comparison.stock
        errors = comparison.errors(models[0])
        memory, stock_memory = (peak_growth(partial(comparison.seconds, each)) for each in models)
        rounds = [[comparison.seconds(each) for each in models] for _ in range(2)]
        seconds, stock_seconds = map(min, zip(*rounds, strict=True))
        return report_of(comparison, models[0], errors, (seconds, stock_seconds), (memory, stock_memory))
