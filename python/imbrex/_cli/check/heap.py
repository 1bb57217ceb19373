"""Keeps the C library's heap as a real job would have it, since that decides how many page faults stock pays for.

The steps that compare gradients run with no checkpoints, and would leave gigabytes of holes in the heap. Stock's large
temporaries would then reuse those, where in a real job each is mapped afresh. That makes stock look faster than it is.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's <malloc.h> has these.
_USUAL_BYTES = 32 << 20  # A process that trains soon has this threshold for mapping, and twice it for trimming.


@contextmanager
def leaving_no_holes() -> Iterator[None]:
    """Has tensors mapped apart from the heap, so that their memory goes back to the system when they are freed."""
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    mallopt = getattr(library, "mallopt", lambda *_: None)  # Only glibc has it.
    mallopt(_M_MMAP_THRESHOLD, 256 << 10)
    try:
        yield
    finally:
        mallopt(_M_MMAP_THRESHOLD, _USUAL_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _USUAL_BYTES)
