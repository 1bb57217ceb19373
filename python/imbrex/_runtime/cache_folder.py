import os
from pathlib import Path


def cache_folder() -> Path:
    """Everything in it can be deleted at any time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()) / "imbrex"
