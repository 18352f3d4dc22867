"""When to call into an agent, and the frames by which a writer asks its reader to do so.

NIXL's own progress thread spins on an idle link, so it is off. Over TCP, bytes then move only while
both sides call into their agents. Over RDMA, the reader has to call only at first contact.
"""

import math
import time

BUSY, IDLE = b"\1", b"\0"
"""The first byte of each frame: whether a write needs the reader's calls. A signal may follow."""

ASK = b"\2"
"""The first byte of a frame that asks, before the probe, which agent to write to.

The writer's `AgentAddresses` follow. The reader answers with the compressed metadata of an extra
agent, or with an empty frame for its main agent.
"""

# A pause is this share of the time since anything last happened. That bounds the delay it adds.
_SHARE = 1 / 4
_SPIN = 0.0002
_LONGEST = 0.02
_STALL = 0.05  # seconds in which no write has finished
_FIRST_PERIOD, _LONGEST_PERIOD = 1.0, 300.0


class PollInterval:
    """The pause between polls, which grows while nothing finishes, as when the peer is frozen."""

    def __init__(self) -> None:
        self._since = 0.0

    def reset(self) -> None:
        self._since = time.monotonic()

    def pause(self, *, busy: bool) -> float:
        if not busy:
            return math.inf
        quiet = time.monotonic() - self._since
        return 0 if quiet < _SPIN else min(quiet * _SHARE, _LONGEST)


class ReaderPolling:
    """Decides whether one connection's writes need the reader to call into its agent.

    A one-sided RDMA write does not need that. But UCX may send a write over RDMA as messages
    without saying so, as it does for GPU memory without GPUDirect. So when a write stalls, the
    reader is asked to poll for a period, which doubles with each stall.
    """

    def __init__(self, *, one_sided: bool) -> None:
        self._until = -math.inf if one_sided else math.inf
        self._lasts, self._since = _FIRST_PERIOD, time.monotonic()

    def moved(self) -> None:
        """Note that a write has finished, or has started with none before it."""
        self._since = time.monotonic()

    def needed(self) -> bool:
        """Ask this only while a write is under way."""
        now = time.monotonic()
        if now >= self._until and now - self._since > _STALL:
            if now - self._until > _LONGEST_PERIOD:  # the earlier stalls were only congestion
                self._lasts = _FIRST_PERIOD
            self._until, self._lasts = now + self._lasts, min(2 * self._lasts, _LONGEST_PERIOD)
        return now < self._until
