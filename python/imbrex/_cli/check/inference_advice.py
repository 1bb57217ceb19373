"""Sets the reports of `imbrex check --inference` side by side, and says which options to use."""

from dataclasses import dataclass
from typing import Any

from imbrex._check.inference import InferenceReport
from imbrex._cli.check.advice import DO_NOT_USE, LEAST_GAIN, NO_GAIN, line_to_paste, row_name


def _row(name: str, report: InferenceReport) -> str:
    rates = "".join(f"{report.rates[unit]:17,.1f}{speedup:8.2f}x" for unit, speedup in report.speedups.items())
    tokens = "" if report.same_tokens is None else f"{report.same_tokens:13.1%}"
    return f"{name:22}{rates}{report.error:14.1e}{tokens}"


def _gain(report: InferenceReport) -> float:
    """Returns the speed-up of the last rate. In generation that is the decoding, which takes most of the time."""
    return list(report.speedups.values())[-1]


def _promise(report: InferenceReport) -> str:
    return f"For {_gain(report):.2f}x{'' if report.same_tokens is None else ' in decoding'}"


@dataclass(frozen=True)
class InferenceAdvice:
    trials: list[dict[str, Any]]  # The first adds no option, and the others lower the precision.
    reports: list[InferenceReport]

    @property
    def report(self) -> InferenceReport:
        return self.reports[0]

    def _table(self) -> list[str]:
        report = self.report
        units = "".join(f"{unit + '/s':>17}{'speed':>9}" for unit in report.rates)
        header = f"{'':22}{units}{report.error_name:>14}{'' if report.same_tokens is None else '  same tokens'}"
        stock = f"{'stock':22}" + "".join(f"{rate:17,.1f}{1:8.2f}x" for rate in report.stock_rates.values())
        return [header, stock, *map(_row, map(row_name, self.trials), self.reports)]

    def __str__(self) -> str:
        lines = [str(self.report), "", *self._table(), ""]
        if not self.report.agrees:
            return "\n".join([*lines, DO_NOT_USE])
        for rounded in self.reports[1:]:
            if rounded.agrees and _gain(rounded) > max(1, _gain(self.report)) * LEAST_GAIN:
                condition = f"if an error of {100 * rounded.error:.2g}% will do:"
                lines += [f"{_promise(rounded)}, {condition}", line_to_paste(rounded.options), ""]
        if _gain(self.report) < LEAST_GAIN:
            return "\n".join([*lines, NO_GAIN])
        return "\n".join([*lines, f"{_promise(self.report)}, add this line:", line_to_paste(self.report.options)])
