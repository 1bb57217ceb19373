"""Implements `imbrex.profile`. The counts themselves are in `_runtime/counters.py`, which every layer writes to."""
