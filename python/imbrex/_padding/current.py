"""Says which call of a model this thread is in, and what is following its padding."""

import threading
from typing import Any

COMPILED_CODE = "compiled code"  # This reader is whatever `torch.compile` has traced, since no mode sees into that.


class _OfThread(threading.local):
    tracker: Any = None
    backward_pass: int | None = None  # The outermost call began in this one. It is None outside such a call.


of_thread = _OfThread()
