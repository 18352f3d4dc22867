"""When to call into an agent, and what a writer tells its reader so that it knows.

NIXL's own progress thread spins on an idle link, so it is off. Over TCP, bytes then move only while
both sides call into their agents.
"""

import math
import time

BUSY, IDLE = b"\1", b"\0"
"""The first byte of each frame: whether a write is under way. A signal may follow it."""

ASK = b"\2"
"""The first byte of a frame that comes before the probe, with the writer's `Reach`. The reader
answers with the compressed card of the agent to write to, or with nothing for the one on offer."""

_SHARE = 1 / 4  # of the time since the last sign of life, which bounds the delay that pauses add
_SPIN = 0.0002
_LONGEST = 0.02


class Pace:
    """Polls come ever more rarely while nothing finishes, as when the peer is frozen."""

    def __init__(self) -> None:
        self._since = 0.0

    def quicken(self) -> None:
        self._since = time.monotonic()

    def pause(self, *, busy: bool) -> float:
        if not busy:
            return math.inf
        quiet = time.monotonic() - self._since
        return 0 if quiet < _SPIN else min(quiet * _SHARE, _LONGEST)
