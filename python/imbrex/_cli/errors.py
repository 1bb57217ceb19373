class UsageError(Exception):
    """Something that the user can put right. The command prints it without a traceback."""


class Interrupted(KeyboardInterrupt):
    """With word of what was kept."""
