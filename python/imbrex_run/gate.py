"""Holds the other ranks back until the first has shown that the program is a distributed one.

So a program that knows nothing of DDP runs once, and not once for each rank. Each restart has a gate of its own.
"""

import os
import signal
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from imbrex_run import environment, notes

_POLL_SECONDS = 0.1


def _attempt() -> str:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def _note(**facts: Any) -> None:
    with notes.opened(os.environ[environment.GATE]) as kept:
        kept.update(facts)


def go_first() -> None:
    _note(first_rank=os.getpid(), attempt=_attempt(), is_open=False)


def let_others_start() -> None:
    _note(is_open=True)


def refuse(reason: str) -> None:
    """Says why a rank stops. The launcher prints that, once for all of them."""
    _note(refusal=reason)


def _meets_others(pid: int) -> bool | None:
    """Says whether a process or a child of it has connected to torchrun's store. It is None once that has ended.

    This also shows the start of a process group in a Python that runs without imbrex.
    """
    try:
        family = [first := psutil.Process(pid), *first.children(recursive=True)]
    except psutil.NoSuchProcess:
        return None
    for process in family:
        with suppress(psutil.Error):
            if any(each.raddr[1:] == (int(os.environ["MASTER_PORT"]),) for each in process.net_connections("tcp")):
                return True
    return False


def wait() -> bool:
    """Returns true once the first rank starts a process group, and false if it ends without one."""
    while True:
        if (kept := notes.read(os.environ[environment.GATE])).get("attempt") == _attempt():
            if kept["is_open"] or (meets_others := _meets_others(kept["first_rank"])):
                let_others_start()
                return True
            if meets_others is None:
                return False
        time.sleep(_POLL_SECONDS)


def end_with_launcher() -> None:
    """Kills this process once the launcher is gone. Linux does that for a rank itself, but not for its children."""

    def watch(address: str) -> None:
        while notes.exist(address):
            time.sleep(10 * _POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    if notes.exist(address := os.environ[environment.GATE]):  # A process in another container may not see it at all.
        threading.Thread(target=watch, args=[address], name="imbrex run", daemon=True).start()


def why_stopped(address: str) -> str:
    """Returns, after the run, why the program was found not to use DDP, or ""."""
    kept = notes.read(address)
    return str(kept.get("refusal") or ("" if kept.get("is_open") else "it ended without starting a process group"))


def has_refused(address: str) -> bool:
    return "refusal" in notes.read(address)
