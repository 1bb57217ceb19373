"""Starts programs under `imbrex run`."""

import subprocess
import sys

IMBREX_RUN = [sys.executable, "-m", "imbrex", "run"]


def run(*words, **options):
    return subprocess.run([*IMBREX_RUN, *map(str, words)], capture_output=True, text=True, **options)
