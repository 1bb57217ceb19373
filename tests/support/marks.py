"""Decides how much a run tries: how many random examples, and which cases `make test` leaves out as slow."""

import os
import sys

import pytest

EXAMPLES = int(os.environ.get("IMBREX_TEST_EXAMPLES", "120"))

not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="it needs forks, links or limits of POSIX")
only_on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def slow(*values, **options):
    """Returns a case for `parametrize` that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def slow_but(kept, values):
    """Returns a case for each value, of which `make test` takes only those in `kept`."""
    return [value if value in kept else slow(value) for value in values]
