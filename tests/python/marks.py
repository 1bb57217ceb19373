"""Marks single cases of a test as slow, so that `make test` keeps the others."""

import pytest


def slow(*values, **options):
    """Returns a case for `parametrize` that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def slow_but(kept, values):
    """Returns a case for each value, of which `make test` takes only those in `kept`."""
    return [value if value in kept else slow(value) for value in values]
