"""Prints the one report of --profile. Each process adds its counts to it, and the outermost prints it as it ends."""

import atexit
import os
import sys

from imbrex_run import environment, notes


def print_at_exit_if_outermost() -> None:
    if not notes.exist(os.environ[environment.PROFILE]):
        address = os.environ[environment.PROFILE] = notes.create()
        atexit.register(_print, address, os.getpid())


def _print(address: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits this handler.
        text = notes.read(address).get("text", "imbrex: the program called no model, so the profile is empty.")
        print(text, file=sys.__stderr__, flush=True)
