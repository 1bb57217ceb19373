"""Runs commands for the tests. Another target takes a new process, since each process has only one."""

import os
import subprocess
import sys


def run(*command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python_on(target, *args, **variables):
    environment = os.environ | {"IMBREX_TARGET": target} | variables
    return subprocess.run([sys.executable, *args], env=environment, capture_output=True, text=True)


def assert_passes_on(target, *args, **variables):
    run = python_on(target, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *args, **variables)
    assert run.returncode == 0, run.stdout + run.stderr
    assert " passed" in run.stdout, run.stdout  # A run in which every test was skipped also ends with 0.
