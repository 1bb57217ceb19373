"""Runs a command on several ranks. torchrun starts and watches them, in this process."""

import argparse
import atexit
import json
import logging
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from imbrex_run import environment, gate, machine, notes, placement, program, report

_ON_ONE_MACHINE = ["--standalone", "--local-addr", "127.0.0.1", "--no-python", "program"]


def _places(count: int | None) -> list[placement.Place]:
    try:
        places = placement.choose(machine.read(os.sched_getaffinity(0)), count)
    except ValueError as error:
        program.fail(str(error))
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return [place._replace(threads=min(place.threads, int(asked))) for place in places]
    return places


def _settings(command: list[str], count: int) -> tuple[argparse.Namespace, list[str]]:
    """Returns torchrun's arguments, and the command of a rank. A command that is torchrun brings its own."""
    from torch.distributed.run import parse_args

    if Path(command[0]).name == "torchrun" or command[1:3] == ["-m", "torch.distributed.run"]:
        settings = parse_args(command[1:] if Path(command[0]).name == "torchrun" else command[3:])
        if settings.nproc_per_node not in ("1", str(count)):
            program.fail(f"--processes gives {count} ranks, so leave torchrun's --nproc-per-node out")
        python = [] if settings.no_python else [sys.executable, "-u", *["-m"] * settings.module]
        command = [*python, settings.training_script, *settings.training_script_args]
    else:
        settings = parse_args(_ON_ONE_MACHINE)
    settings.nproc_per_node, settings.module, settings.no_python, settings.run_path = str(count), True, False, False
    settings.training_script, settings.training_script_args = "imbrex_run.rank", []
    if settings.log_dir is None and settings.redirects == settings.tee == "0" and not settings.local_ranks_filter:
        settings.log_dir = os.devnull  # Otherwise torchrun leaves a temporary folder behind.
    return settings, command


def _pass_on(number: int, frame: object) -> None:
    for rank in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(number)


def _launch(settings: argparse.Namespace) -> int:
    """Returns the exit status of the first rank that fails, or 0. The number of a signal is negative."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import run

    logging.disable(logging.ERROR)  # A rank reports its own failure, and torchrun would bury that.
    for number in signal.SIGUSR1, signal.SIGUSR2:  # Schedulers ask for a checkpoint by these. torchrun has the others.
        signal.signal(number, _pass_on)
    try:
        run(settings)
    except ChildFailedError as error:
        return int(next(iter(error.failures.values())).exitcode)
    except SignalException as error:
        return -error.sigval
    return 0


def _die_if_signalled(status: int) -> None:
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)


def run(command: list[str], count: int | None) -> NoReturn:
    """Runs the command on `count` ranks, or on as many as suit the machine, and ends as they do."""
    places = _places(count)  # This comes before PyTorch's import, in which OpenMP may narrow the affinity.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # There is nothing to end until torchrun sets its own handlers.
    os.environ.setdefault("ACCELERATE_USE_CPU", "true")  # Without it, Accelerate and Trainer start no DDP on a CPU.
    address = os.environ[environment.GATE] = notes.create()
    settings, command = _settings(command, len(places))
    # torchrun would expand a `$` in an argument, so the command goes past it.
    os.environ[environment.RANKS] = json.dumps({"launcher": os.getpid(), "places": places, "command": command})

    status = 0
    atexit.register(lambda: _die_if_signalled(status))  # It runs after the report's handler.
    if environment.PROFILE in os.environ:
        report.print_at_exit_if_outermost()
    status = _launch(settings)
    if (status == 0 or gate.has_refused(address)) and (reason := gate.why_stopped(address)):
        status = program.BAD_USAGE
        program.fail(
            f"--processes needs a program that uses DDP (DistributedDataParallel), but {reason}. Each rank would only"
            " repeat the same work, so imbrex has stopped. Leave --processes out, or train with Trainer, Accelerate"
            " or DDP"
        )
    sys.exit(status if status >= 0 else 128 - status)
