"""When to call into an agent, and what a writer tells its reader so that it knows.

NIXL's own progress thread spins on an idle link, so it is off. Over TCP, bytes then move only while
both sides call into their agents. Over RDMA, the reader has to call only at first contact.
"""

import math
import time

BUSY, IDLE = b"\1", b"\0"
"""The first byte of each frame: whether a write needs the reader's calls. A signal may follow."""

ASK = b"\2"
"""The first byte of a frame that comes before the probe, with the writer's `Reach`. The reader
answers with the compressed card of the agent to write to, or with nothing for the one on offer."""

_SHARE = 1 / 4  # of the time since the last sign of life, which bounds the delay that pauses add
_SPIN = 0.0002
_LONGEST = 0.02
_STALL = 0.05  # seconds in which no write has finished
_FIRST_HELP, _LONGEST_HELP = 1.0, 300.0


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


class Help:
    """Whether one connection's writes need the reader to call into its agent.

    UCX does not say when it sends a write over RDMA as messages, as it does for GPU memory without
    GPUDirect. So a write that stalls gets help, for twice as long after each stall.
    """

    def __init__(self, *, one_sided: bool) -> None:
        self._until = -math.inf if one_sided else math.inf
        self._lasts, self._since = _FIRST_HELP, time.monotonic()

    def moved(self) -> None:
        """Note that a write has finished, or has started with none before it."""
        self._since = time.monotonic()

    def needed(self) -> bool:
        """Ask this only while a write is under way."""
        now = time.monotonic()
        if now >= self._until and now - self._since > _STALL:
            if now - self._until > _LONGEST_HELP:  # the earlier stalls were only congestion
                self._lasts = _FIRST_HELP
            self._until, self._lasts = now + self._lasts, min(2 * self._lasts, _LONGEST_HELP)
        return now < self._until
