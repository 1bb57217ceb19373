"""Measures what a job costs with the advised options, with int8, and with checkpointing the other way."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

from imbrex._cli.check.advice import Advice, Trial
from imbrex._cli.check.job import Job, Memory, Variant


@dataclass(frozen=True)
class Cost:
    seconds: float  # It is the time of one step.
    memory: Memory


@dataclass(frozen=True)
class Costs:
    """Holds the costs for one way to store the weights."""

    advised: Cost
    int8: Cost | None  # It is None unless int8 gains more.
    switched: Cost | None  # It has checkpointing the other way, and is None for a model that has no checkpointing.


@dataclass(frozen=True)
class Choices:
    """Holds the options of `optimize` that were advised. It holds no model, so it can outlive the weights."""

    options: dict[str, Any]
    int8_options: dict[str, Any] | None
    switched_checkpointing: bool | None  # It is the opposite of the job's, or None for a model that has none.


def _warm_variant(job: Job, options: dict[str, Any], checkpointing: bool | None = None) -> Variant:
    job.warm_up(variant := job.variant(options, checkpointing))
    return variant


def _ratio(times: list[float], base_times: list[float]) -> float:
    return median(time / base for time, base in zip(times, base_times, strict=True))


def costs_of_advice(job: Job, advice: Advice, choices: Choices, took_step: Callable[[], object]) -> tuple[Cost, Costs]:
    """Returns stock's cost and imbrex's. Their times are those of the advice, so that the two agree."""

    def cost_of(trial: Trial) -> Cost:
        return Cost(median(advice.stock.times) / trial.speedup, job.memory(trial.variant))

    with job.comparison.timing():
        stock, advised = cost_of(advice.stock), cost_of(advice.best)
        int8 = cost_of(advice.int8) if advice.int8 else None
        if choices.switched_checkpointing is None:
            return stock, Costs(advised, int8, switched=None)
        switched = _warm_variant(job, choices.options, choices.switched_checkpointing)
        ratio = _ratio(*job.times_in_turn([switched, advice.best.variant], took_step))
        return stock, Costs(advised, int8, Cost(advised.seconds * ratio, job.memory(switched)))


def costs_of_choices(job: Job, choices: Choices, took_step: Callable[[], object]) -> Costs:
    """Measures a job for which no options have been tried."""
    with job.comparison.timing():
        variants = {"advised": _warm_variant(job, choices.options)}
        if choices.int8_options is not None:
            variants["int8"] = _warm_variant(job, choices.int8_options)
        if choices.switched_checkpointing is not None:
            variants["switched"] = _warm_variant(job, choices.options, choices.switched_checkpointing)
        times = dict(zip(variants, job.times_in_turn(list(variants.values()), took_step), strict=True))
        costs = {
            name: Cost(median(times["advised"]) * _ratio(times[name], times["advised"]), job.memory(variant))
            for name, variant in variants.items()
        }
    return Costs(costs["advised"], costs.get("int8"), costs.get("switched"))
