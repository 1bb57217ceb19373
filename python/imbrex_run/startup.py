"""Enables imbrex as soon as a process has imported PyTorch. Until then it costs one look at each import's name."""

import os
import sys
from collections.abc import Callable
from types import ModuleType

from imbrex_run import environment, imports

# Each of these can be the first to import PyTorch. imbrex wraps the last two, so they have to be whole when it starts.
_WATCHED = "torch", "imbrex", "transformers.modeling_utils", "transformers.generation.utils"


def _enable() -> None:
    __import__("imbrex._launched", fromlist=["start"]).start()


class _OutermostImport:
    """Enables imbrex at the end of PyTorch's import, or of the watched module that has caused it."""

    def __init__(self) -> None:
        self._has_begun = False

    def __call__(self, module: ModuleType, execute: Callable[[], None]) -> None:
        is_outermost, self._has_begun = not self._has_begun, True
        try:
            execute()
        except BaseException:
            self._has_begun = not is_outermost  # The program may try again.
            raise
        if is_outermost:
            _enable()


def start() -> None:
    if environment.OPTIONS not in os.environ:
        return
    if environment.PROFILE in os.environ:
        from imbrex_run import report

        report.print_at_exit_if_outermost()
    if "torch" in sys.modules:  # The user's own sitecustomize has imported it.
        _enable()
    else:
        imports.watch(_WATCHED, _OutermostImport())
