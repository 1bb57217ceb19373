"""Compares generation or encoding on imbrex with the same on stock PyTorch."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from imbrex._check.comparison import (
    TOLERANCES,
    options_for,
    precision_to_check,
    relative_error,
    require_cpu,
    with_same_parameters,
)
from imbrex._check.inference_tasks import Encoding, Generation, Rates
from imbrex._graph.structure import repeated_blocks
from imbrex._optimize import optimize, restore
from imbrex._profile.report import Profile, profile
from imbrex._runtime.precision import matmul_precision

_ROUNDS = 3


@dataclass(frozen=True)
class InferenceReport:
    """Holds the outcome of `check(..., inference=True)`.

    The error is relative to stock's results in float32. It is that of the worst step's logits, or of the worst output.
    """

    error: float
    same_tokens: float | None  # It is the share of the chosen tokens that are stock's, and None for an encoder.
    rates: Rates
    stock_rates: Rates
    options: dict[str, Any]  # `optimize` got these.
    profile: Profile
    tolerance: float

    @property
    def agrees(self) -> bool:
        """Goes by the error alone, since any rounding may decide between two tokens that are nearly tied."""
        return self.error <= self.tolerance

    @property
    def speedups(self) -> dict[str, float]:
        return {name: rate / self.stock_rates[name] for name, rate in self.rates.items()}

    @property
    def error_name(self) -> str:
        return "output error" if self.same_tokens is None else "logit error"

    def __str__(self) -> str:
        verdict = "the results agree, within" if self.agrees else "THE RESULTS DISAGREE, by more than"
        facts = {self.error_name: f"{self.error:.1e}: {verdict} {self.tolerance:.2g}"}
        if self.same_tokens is not None:
            facts["chosen tokens"] = f"{self.same_tokens:.1%} are stock's"
        for name, speedup in self.speedups.items():
            facts[name] = f"{self.rates[name]:,.1f} a second, stock {self.stock_rates[name]:,.1f}: {speedup:.2f}x"
        return "\n".join([*(f"{name:15} {fact}" for name, fact in facts.items()), "", str(self.profile)])


def _median_rates(rounds: list[Rates], stock_rounds: list[Rates]) -> Rates:
    """Scales the median ratio to stock's median rate, since only ratios hold from round to round."""
    pairs = list(zip(rounds, stock_rounds, strict=True))
    return {
        name: median(ours[name] / stock[name] for ours, stock in pairs) * median(stock[name] for stock in stock_rounds)
        for name in rounds[0]
    }


class InferenceComparison:
    """Compares optimised copies of a model with a stock copy. All share the model's weights, and none changes them."""

    def __init__(self, model: Any, batch: Any, precision: str | None) -> None:
        self._precision = precision_to_check(model, precision)
        require_cpu(model)
        can_generate = getattr(model, "can_generate", lambda: False)()
        self._task = Generation(batch) if can_generate else Encoding(batch)
        self._stock = restore(with_same_parameters(model)).eval()

    def runs_for(self, trials: Sequence[dict[str, Any]]) -> int:
        """Counts the calls of `took_run` that `reports` makes."""
        return 1 + _ROUNDS + len(trials) * (_ROUNDS + 3)

    def reports(
        self, trials: Sequence[dict[str, Any]] = ({},), took_run: Callable[[], object] = lambda: None
    ) -> list[InferenceReport]:
        """Returns a report for each trial's further options. The models are timed in turn."""
        in_float32 = matmul_precision("highest") if self._precision else nullcontext()
        with torch.random.fork_rng(devices=[]), in_float32, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "imbrex: ")  # The profile gives the same reasons.
            expected, _ = self._outputs(self._stock)
            if not all(output.isfinite().all() for output in expected):
                raise ValueError(f"check: stock's own {self._task.output_name} on this batch are not all finite")
            took_run()
            with torch.autocast("cpu", torch.bfloat16) if self._precision == "bf16" else nullcontext():
                return self._compare(trials, expected, took_run)

    def _outputs(self, model: nn.Module) -> tuple[list[Tensor], float | None]:
        torch.manual_seed(0)
        return self._task.outputs(model)

    def _compare(
        self, trials: Sequence[dict[str, Any]], expected: list[Tensor], took_run: Callable[[], object]
    ) -> list[InferenceReport]:
        def rates_of(model: nn.Module) -> Rates:
            rates = self._task.rates(model)
            took_run()
            return rates

        tolerance = TOLERANCES[self._precision or "highest"]
        if self._precision == "bf16":  # Some models lose far more to bfloat16 than others, in stock too.
            tolerance = max(tolerance, 2 * relative_error(self._outputs(self._stock)[0], expected))
        # The blocks are traced at once, since tracing must not begin in a run that is timed.
        tracing: dict[str, Any] = {} if next(repeated_blocks(self._stock), None) is None else {"compile": True}
        options = [tracing | options_for(self._precision) | trial for trial in trials]
        models = [optimize(with_same_parameters(self._stock), **each) for each in options]
        accuracies = []
        for model in models:
            rates_of(model)
            outputs, same_tokens = self._outputs(model)
            accuracies.append((relative_error(outputs, expected), same_tokens))
            took_run()
        rounds = [[rates_of(model) for model in (self._stock, *models)] for _ in range(_ROUNDS)]
        stock_rounds, *our_rounds = map(list, zip(*rounds, strict=True))
        stock_rates, reports = _median_rates(stock_rounds, stock_rounds), []
        for model, each, accuracy, rounds_of_model in zip(models, options, accuracies, our_rounds, strict=True):
            with profile() as record:
                rates_of(model)
            rates = _median_rates(rounds_of_model, stock_rounds)
            limit = max(tolerance, TOLERANCES[each.get("precision", "highest")])
            reports.append(InferenceReport(*accuracy, rates, stock_rates, each, record, limit))
        return reports
