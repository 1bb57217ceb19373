"""Accounts for a step: imbrex's kernels, stock's operators and the rest."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any

from imbrex._profile.stock_timing import timing_optimizers
from imbrex._runtime.counters import Counters, Effort, counting
from imbrex._runtime.target import host_traits

_MOST_STOCK_ROWS = 8
_LEAST_SHARE = 0.005  # A stock operator is shown only if it takes this share of the wall time.
_COUNTS, _EFFORTS = ("native", "fallback", "_reasons", "_notes"), ("_efforts", "_stock_efforts")


def _rate(effort: Effort) -> str:
    amount, unit = (effort.flops, "GFLOP/s") if effort.flops else (effort.bytes, "GB/s")
    return f" {amount / max(effort.seconds, 1e-9) / 1e9:8.1f} {unit}" if amount else ""


def _by_time(efforts: Mapping[str, Effort]) -> list[tuple[str, Effort]]:
    return sorted(efforts.items(), key=lambda item: -item[1].seconds)


class Profile(Counters):
    """`native` and `fallback` count forward calls by operator. Printing it adds times, rates and reasons."""

    def __init__(self) -> None:
        super().__init__()
        self._start, self._end = time.perf_counter(), 0.0

    def is_empty(self) -> bool:
        return not (self._efforts or self._stock_efforts or self._reasons or self._notes)

    def to_data(self) -> dict[str, Any]:
        """Returns all that it holds, in a form that JSON can store."""
        return {
            "seconds": self.wall_seconds,
            "counts": {name: [*getattr(self, name).items()] for name in _COUNTS},
            "efforts": {name: {key: astuple(row) for key, row in getattr(self, name).items()} for name in _EFFORTS},
        }

    @classmethod
    def from_data(cls, parts: Sequence[dict[str, Any]]) -> "Profile":
        """Returns the sum of the profiles that `to_data` gave, as if they had run one after another."""
        total = cls()
        total._start, total._end = 0.0, sum(part["seconds"] for part in parts)
        for part in parts:
            for name, counts in part["counts"].items():
                getattr(total, name).update({key if isinstance(key, str) else tuple(key): n for key, n in counts})
            for name, efforts in part["efforts"].items():
                for key, row in efforts.items():
                    getattr(total, name)[key] += Effort(*row)
        return total

    @property
    def wall_seconds(self) -> float:
        return (self._end or time.perf_counter()) - self._start

    @property
    def seconds(self) -> float:
        """Returns the time spent in imbrex kernels, forward and backward."""
        return sum(effort.seconds for effort in self._efforts.values())

    @property
    def stock_seconds(self) -> float:
        """Returns the time spent in the stock operators of optimised models, both ways, and in stock optimisers."""
        return sum(effort.seconds for effort in self._stock_efforts.values())

    @property
    def _seconds_by_kernel(self) -> dict[str, float]:
        return {name: effort.seconds for name, effort in self._efforts.items()}

    @property
    def guarded_share(self) -> float | None:
        """Returns the share of the large matmuls that the guard sent to a wider format, or None if none ran."""
        total = sum(self._efforts.values(), Effort())
        return total.guarded / (total.narrow + total.guarded) if total.narrow + total.guarded else None

    @property
    def int8_share(self) -> float:
        """Returns the share of the large matmuls' multiply-adds that ran in int8."""
        total = sum(self._efforts.values(), Effort())
        return total.int8 / max(1, total.narrow + total.guarded)

    def _summary(self) -> list[str]:
        if host_traits().is_modelled:
            return ["These times and rates are modelled. Nothing ran on a Sunway chip."]
        wall = max(self.wall_seconds, 1e-9)
        ours, stock = self.seconds / wall, self.stock_seconds / wall
        return [
            f"Wall time {wall * 1e3:,.1f} ms: {ours:.0%} in imbrex kernels, {stock:.0%} in stock operators, and"
            f" {max(0, 1 - ours - stock):.0%} in Python and the rest."
        ]

    def _formats(self) -> list[str]:
        if self.guarded_share is None:
            return []
        if self.int8_share:
            return [
                f"{self.int8_share:.1%} of the large products ran in int8."
                f" The guard sent {self.guarded_share:.2%} to int16 or fp32."
            ]
        return [f"Large products ran in int16, but for {self.guarded_share:.2%} of their blocks, which needed fp32."]

    def _tables(self) -> list[str]:
        stock = [row for row in _by_time(self._stock_efforts) if row[1].seconds >= _LEAST_SHARE * self.wall_seconds]
        tables = {"imbrex kernel": _by_time(self._efforts), "stock operator": stock[:_MOST_STOCK_ROWS]}
        width = max(len(name) for title, rows in tables.items() for name in (title, *dict(rows)))
        lines = []
        for title, rows in tables.items():
            lines += ["", f"{title:{width}} {'calls':>7} {'ms':>10}"] if rows else []
            lines += [f"{name:{width}} {row.calls:7} {row.seconds * 1e3:10.2f}{_rate(row)}" for name, row in rows]
        return lines

    def _fallbacks(self) -> list[str]:
        """Returns a line for each reason. Calls that were too small to gain come last."""
        calls: dict[str, list[str]] = {}
        for (name, reason), count in self._reasons.most_common():
            calls.setdefault(reason, []).append(f"{name} x {count}")
        reasons = sorted(calls, key=lambda reason: reason.startswith("stock is faster"))
        lines = [f"  {', '.join(calls[reason])}: {reason}" for reason in reasons]
        return ["", "Left to stock PyTorch:", *lines] if lines else []

    def __str__(self) -> str:
        notes = [f"{note} ({count} x)" for note, count in self._notes.most_common()]
        return "\n".join([*self._summary(), *self._formats(), *notes, *self._tables(), *self._fallbacks()])


@contextmanager
def profile() -> Iterator[Profile]:
    """Records every imbrex call inside the block, on any thread, and times what optimised models leave to stock."""
    record = Profile()
    try:
        with counting(record), timing_optimizers():
            yield record
    finally:
        record._end = time.perf_counter()
