"""Times kernels for Triton's autotuner."""

from collections.abc import Callable, Sequence
from typing import Any

import triton.testing

from imbrex._runtime.target import CPU, clock
from imbrex._triton.launcher import Work, recorded_launches


def time_once(run: Callable[[], object], *, quantiles: Sequence[float], **_: object) -> list[float]:
    start = clock(CPU)
    run()
    return [(clock(CPU) - start) * 1e3] * len(quantiles)


class Timer:
    """Times a piece of work once, however many configurations lead to it.

    Those that differ only in a GPU's options, such as `num_warps` and `num_stages`, give the same C++.
    """

    def __init__(self) -> None:
        self._times: dict[tuple[tuple[Work, ...], str], Any] = {}
        self._configurations: set[tuple[str, ...]] = set()

    def __call__(self, run: Callable[[], object], **options: Any) -> Any:
        with recorded_launches() as launches:
            run()
        key, configuration = (tuple(work for work, _ in launches), repr(options)), tuple(own for _, own in launches)
        if configuration in self._configurations:  # A new round has begun, and the data may have changed.
            self._times.clear()
            self._configurations.clear()
        self._configurations.add(configuration)
        if key not in self._times:
            self._times[key] = triton.testing.do_bench(run, **options)
        return self._times[key]
