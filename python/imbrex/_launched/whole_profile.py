"""Profiles a process until it ends, and then adds its counts to the one report of `imbrex run --profile`."""

import atexit
import multiprocessing.util
import sys
from contextlib import ExitStack
from typing import Any

from imbrex_run import notes

from imbrex._profile.report import Profile, profile
from imbrex._runtime.forks import after_fork


class _Recorder:
    def __init__(self, address: str) -> None:
        self._address, self._stack = address, ExitStack()
        self._record: Profile | None = None

    def begin(self) -> None:
        """Starts afresh. A forked child would otherwise report its parent's work again."""
        self._stack.close()
        self._record = self._stack.enter_context(profile())

    def hand_in(self) -> None:
        self._stack.close()
        record, self._record = self._record, None
        if record is None or record.is_empty():
            return
        with notes.opened(self._address) as kept:
            processes: list[dict[str, Any]] = kept.setdefault("processes", [])
            processes.append(record.to_data())
            what = "the program" if len(processes) == 1 else f"{len(processes)} processes, with their times added up"
            kept["text"] = f"imbrex: profile of {what}\n{Profile.from_data(processes)}"
        if not notes.exist(self._address):  # This process has outlived the one that would have printed it.
            print(kept["text"], file=sys.__stderr__)

    def hand_in_as_worker(self) -> None:
        """A forked worker of `multiprocessing` runs its finalisers as it ends, but not the handlers of `atexit`."""
        multiprocessing.util.Finalize(None, self.hand_in, exitpriority=0)


def start(address: str) -> None:
    recorder = _Recorder(address)
    recorder.begin()
    atexit.register(recorder.hand_in)
    after_fork(recorder.begin)
    multiprocessing.util.register_after_fork(recorder, _Recorder.hand_in_as_worker)
    recorder.hand_in_as_worker()
