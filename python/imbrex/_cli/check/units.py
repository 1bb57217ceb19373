"""Writes sizes and times for people."""


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"


def duration(seconds: float) -> str:
    """Takes the largest unit of which there are at least two."""
    for unit, size in ("days", 86_400), ("h", 3_600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s"
