"""An operator takes no Python objects, so it is given a kernel as a key, and its members as names and values."""

import itertools
from collections.abc import Sequence
from typing import Any

from imbrex._jit.cache import digest

_registered: dict[str, Any] = {}
_numbers = itertools.count()


def register(callee: Any, contents: object) -> str:
    """Returns a new key for a kernel. It includes a digest of the contents, since graphs are also cached on disk."""
    key = f"{digest(contents)}-{next(_numbers)}"
    _registered[key] = callee
    return key


def registered(key: str) -> Any:
    return _registered[key]


def members_of(keywords: str, values: Sequence[float]) -> dict[str, float]:
    return dict(zip(keywords.split(), values, strict=True))
