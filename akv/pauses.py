"""Waiting between attempts that must not be given up."""

from collections.abc import Iterator


def pauses() -> Iterator[float]:
    """Yield the seconds to wait between attempts, for ever: from 0.1, doubling up to 30."""
    pause = 0.1
    while True:
        yield pause
        pause = min(2 * pause, 30.0)
