"""Waiting between attempts that must not be given up."""

from collections.abc import Iterator


def pauses() -> Iterator[float]:
    """Seconds to wait between attempts at getting a proof. They never run out."""
    pause = 0.1
    while True:
        yield pause
        pause = min(2 * pause, 30.0)
