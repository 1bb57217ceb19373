from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    """Returns the folder of imbrex's caches. Anything in it can be deleted at any time."""
    return user_cache_path("imbrex")
