import torch


class UsageError(Exception):
    """Reports something that the user can put right. The command prints it without a traceback."""


class Interrupted(KeyboardInterrupt):
    """Reports an interruption. Its message says what was kept."""


def is_out_of_memory(error: BaseException) -> bool:
    """Says whether memory ran out. PyTorch's CPU allocator, and C++ code under it, raise a plain RuntimeError."""
    signs = "can't allocate memory", "Cannot allocate memory", "bad_alloc", "can't start new thread"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def cause_of(error: BaseException) -> str:
    """Describes an error in one line."""
    return "memory ran out" if is_out_of_memory(error) else str(error).strip().partition("\n")[0] or repr(error)
