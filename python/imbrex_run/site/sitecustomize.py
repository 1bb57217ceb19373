"""Starts imbrex in a Python process of `imbrex run`, which has put this folder first on PYTHONPATH.

The process may belong to another environment, so this file keeps to the syntax that every Python has.
"""

import os
import sys


def _is_importable(name):
    # type: (str) -> bool
    """Imports a module, and says whether there is one. An error inside the module is still raised."""
    try:
        __import__(name)
    except ImportError as error:
        if getattr(error, "name", name) != name:
            raise
        return False
    return True


_folder = os.path.dirname(__file__)  # noqa: PTH120
sys.path[:] = [entry for entry in sys.path if entry != _folder]
_this_module = sys.modules.pop("sitecustomize")
try:
    _is_importable("sitecustomize")  # This file has hidden the user's own.
finally:
    sys.modules.setdefault("sitecustomize", _this_module)
    if sys.version_info >= (3, 10) and _is_importable("imbrex_run"):
        import imbrex_run.startup

        imbrex_run.startup.start()
