"""`profile` and `check`."""
