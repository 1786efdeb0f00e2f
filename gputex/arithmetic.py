"""Integer arithmetic that every layer uses."""


def divide_up(dividend: int, divisor: int) -> int:
    """Return `dividend` / `divisor`, rounded up."""
    return -(-dividend // divisor)
