"""Tries the options of `optimize` that apply to a model, and says which to use."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

from imbrex._check.comparison import TOLERANCES, Comparison
from imbrex._check.memory import peak_growth
from imbrex._check.report import Report, report_of
from imbrex._cli.check.heap import leaving_no_holes
from imbrex._cli.check.job import ROUNDS, Job, Variant
from imbrex._graph.structure import repeated_blocks
from imbrex._runtime.native import native

LEAST_GAIN = 1.03  # A smaller gain may be noise, and is not worth an option.
INT8 = {"precision": "int8"}
DO_NOT_USE = "Do not use imbrex on this model, and please report this."
NO_GAIN = "At stock's precision, imbrex gains nothing on this model and batch."


@dataclass
class Trial:
    """Records the trial of one option, on top of the earlier ones that work."""

    option: dict[str, Any]
    options: dict[str, Any]
    variant: Variant
    errors: tuple[float, float] = (0, 0)
    refusal: str = ""  # It says why the option is not advised, whatever its speed.
    times: list[float] = field(default_factory=list)
    speedup: float = 1
    memory_bytes: int = 0


def _arguments(options: dict[str, Any]) -> list[str]:
    return [f"{name}={value!r}".replace("'", '"') for name, value in options.items()]


def row_name(option: dict[str, Any]) -> str:
    return " ".join(["+", *_arguments(option)]) if option else "imbrex.optimize"


def line_to_paste(options: dict[str, Any]) -> str:
    return f"    model = imbrex.optimize({', '.join(['model', *_arguments(options)])})"


def _ways_to_use(options: dict[str, Any]) -> list[str]:
    """Returns the line to paste, and the command that needs no edit. That traces the blocks once it pays."""
    flags = [
        f"--{name.replace('_', '-')}{'' if value is True else f' {value}'}"
        for name, value in options.items()
        if name != "compile"
    ]
    return [line_to_paste(options), "Or, with no edit:", f"    {' '.join(['imbrex run', *flags, 'train.py'])}"]


def _row(name: str, trial: Trial, stock: Trial) -> str:
    """Formats a trial. Its time is scaled to stock's median, since only ratios hold from round to round."""
    if not trial.times:
        return f"{name:22}left out: {trial.refusal}"
    memory = f"{trial.memory_bytes / 2**20:,.0f} MB"
    error, seconds = f"{trial.errors[1]:.1e}" if trial.errors[1] else "", median(stock.times) / trial.speedup
    return f"{name:22}{seconds * 1e3:9,.0f} ms{trial.speedup:8.2f}x{memory:>12}{error:>16}".rstrip()


@dataclass(frozen=True)
class Advice:
    stock: Trial
    trials: list[Trial]
    best: Trial
    report: Report  # It describes the best trial.

    @property
    def int8(self) -> Trial | None:
        """Returns the trial of int8, if it gains more."""
        last = self.trials[-1]
        return last if last.option == INT8 and last.speedup > max(1, self.best.speedup) * LEAST_GAIN else None

    def __str__(self) -> str:
        names = [row_name(trial.option) for trial in self.trials]
        rows = [_row(*pair, self.stock) for pair in zip(["stock", *names], [self.stock, *self.trials], strict=True)]
        lines = [str(self.report), "", f"{'':22}{'step':>12}{'speed':>9}{'memory':>12}{'gradient error':>16}"]
        lines += [*rows, ""]
        if not self.report.agrees:
            return "\n".join([*lines, DO_NOT_USE])
        if int8 := self.int8:
            promise = f"For {int8.speedup:.2f}x, if a gradient error of {int8.errors[1]:.1%} will do:"
            lines += [promise, *_ways_to_use(int8.options), ""]
        if self.best.speedup < LEAST_GAIN:
            return "\n".join([*lines, NO_GAIN])
        return "\n".join([*lines, f"For {self.best.speedup:.2f}x, add this line:", *_ways_to_use(self.best.options)])


def _has_int8() -> bool:
    return bool(native.run_at_peak("int8") > 0)


def options_that_apply(comparison: Comparison, has_token_loss: bool) -> list[dict[str, Any]]:
    has_blocks = next(repeated_blocks(comparison.stock), None) is not None
    applies = {"compile": has_blocks, "skip_padding": has_blocks and comparison.padding, "fuse_loss": has_token_loss}
    offers_int8 = comparison.precision in (None, "highest", "bf16") and _has_int8()
    return [{}, *({name: True} for name, does in applies.items() if does), *[INT8] * offers_int8]


def steps_for(options: list[dict[str, Any]]) -> int:
    return (len(options) + 1) * (ROUNDS + 3)


def _try(job: Job, option: dict[str, Any], before: dict[str, Any], took_step: Callable[[], object]) -> Trial:
    trial, tolerance = Trial(option, before | option, job.stock), job.comparison.tolerance
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trial.variant = job.variant(trial.options)
            trial.errors = job.errors(trial.variant)
            took_step()
            job.warm_up(trial.variant)
            took_step()
    except (RuntimeError, ValueError) as error:
        if not option:
            raise
        trial.refusal = str(error).strip().partition("\n")[0]
        return trial
    notes = [text for warning in caught if (text := str(warning.message)).startswith("imbrex: ")]
    if not max(trial.errors) <= max(tolerance, TOLERANCES["int8"] * (option == INT8)) and option:
        trial.refusal = f"its error is {max(trial.errors):.1e}"
    elif own := [note for note in notes if any(name in note for name in option)]:
        trial.refusal = own[0].removeprefix("imbrex: ")
    return trial


def advise(job: Job, options: list[dict[str, Any]], took_step: Callable[[], object]) -> Advice:
    """Tries each option on top of the earlier ones that work."""
    comparison = job.comparison
    with ExitStack() as stack:
        with leaving_no_holes():
            stack.enter_context(comparison.running())
        took_step()
        stock, trials, accepted = Trial({}, {}, job.stock, comparison.stock_errors), [], comparison.options
        for option in options:
            trials.append(trial := _try(job, option, accepted, took_step))
            accepted = accepted if trial.refusal else trial.options
        working = [trial for trial in trials if not trial.refusal]
        timed = [stock, *working]
        for trial, times in zip(timed, job.times_in_turn([each.variant for each in timed], took_step), strict=True):
            trial.times = times
            trial.speedup = median(theirs / ours for theirs, ours in zip(stock.times, trial.times, strict=True))
            trial.memory_bytes = peak_growth(partial(comparison.seconds, trial.variant.model))
            took_step()
        best = working[0]
        # If plain imbrex is wrong, no option is advised, since it might only hide the fault.
        for trial in working if max(best.errors) <= comparison.tolerance else []:
            best = trial if trial.option != INT8 and trial.speedup > best.speedup * LEAST_GAIN else best
        seconds, memory = median(stock.times), (best.memory_bytes, stock.memory_bytes)
        comparison.seconds(best.variant.model)  # This step fills the pool again.
        report = report_of(comparison, best.variant.model, best.errors, (seconds / best.speedup, seconds), memory)
        return Advice(stock, trials, best, report)
