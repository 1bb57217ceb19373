"""Mends a module's state in the child of a fork."""

import os
import sys
from collections.abc import Callable


def after_fork(function: Callable[[], object]) -> None:
    if sys.platform != "win32":  # Windows cannot fork.
        os.register_at_fork(after_in_child=function)
