"""The clock, the timers and the queues that all parts of the core share."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

from akv.backends.transport import Path
from akv.protocol import wire
from akv.protocol.actions import Action, Log, Origin, Transmit
from akv.protocol.messages import Packet, Profile
from akv.settings import Settings
from akv.ticket import Endpoint
from akv.trust import TrustedPeers

_Entry = tuple[float, int]
_SLACK = 0.1


def worth_moving(set_for: float, due: float) -> bool:
    """Whether to reset a timer. Letting it fire a little early costs less than moving it often."""
    return not set_for <= due <= set_for + _SLACK


class Timers:
    def __init__(self) -> None:
        self._heap: list[_Entry] = []
        self._live: dict[int, Callable[[], None]] = {}
        self._ids = itertools.count()

    def start(self, when: float, callback: Callable[[], None]) -> int:
        timer = next(self._ids)
        self._live[timer] = callback
        heapq.heappush(self._heap, (when, timer))
        return timer

    def cancel(self, timer: int | None) -> None:
        """Cancel `timer`, unless it is `None` or has fired."""
        if timer is not None:
            self._live.pop(timer, None)
        # Most timers are cancelled long before they are due, and must not pile up until then.
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = [entry for entry in self._heap if entry[1] in self._live]
            heapq.heapify(self._heap)

    def earliest(self) -> float:
        while self._heap and self._heap[0][1] not in self._live:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def fire_next(self, now: float) -> bool:
        if due := self.earliest() <= now:
            self._live.pop(heapq.heappop(self._heap)[1])()
        return due


_WARN_EVERY = 1.0

_T = TypeVar("_T")


class CoreContext:
    def __init__(
        self, profile: Profile, settings: Settings, trusted: TrustedPeers, paths: Sequence[Path]
    ) -> None:
        self.profile = profile
        self.serves_memory = Endpoint.parse(profile.endpoint).memory
        self.settings = settings
        self.trusted = trusted
        self.paths = {path.name: path for path in paths}  # the core only reads their properties
        self.versions = wire.VERSIONS
        self.now = 0.0
        self.rotations = 0
        self.timers = Timers()
        self.actions: deque[Action] = deque()
        self.deferred: deque[tuple[Callable[[Any], object], deque[Any]]] = deque()
        self.requests: dict[int, Any] = {}  # each `Request` that has not been released
        self.quarantined: dict[Any, None] = {}  # those of them that have ended
        self.ids = itertools.count()
        self.flushes: dict[Callable[[], None], None] = {}  # an ordered set
        self._warned: dict[str, float] = {}

    def after(self, delay: float, callback: Callable[[], None]) -> int:
        return self.timers.start(self.now + delay, callback)

    def defer(self, act: Callable[[_T], object], items: Sequence[_T]) -> None:
        """Call `act` with each item later, one at a time, after all that was deferred before.

        Doing something to thousands of requests at once would stall the loop. Other events come
        between the calls, so `act` must check that its item still needs it.
        """
        if items:
            self.deferred.append((act, deque(items)))

    def fresh_name(self) -> str:
        """Return a name that no runtime has used before."""
        return f"{self.profile.incarnation}.{next(self.ids)}"

    def transmit(self, to: Origin, packet: Packet, version: int) -> None:
        with suppress(MemoryError):  # the packet counts as lost, and is repeated
            self.actions.append(Transmit(to, wire.encode(packet, version)))

    def log(self, level: Literal["debug", "info", "warning"], event: str, **fields: object) -> None:
        self.actions.append(Log(level, event, fields))

    def warn_rarely(self, event: str, **fields: object) -> None:
        """Log at most once a second, for events that anyone on the network can cause."""
        if self.now >= self._warned.get(event, -math.inf) + _WARN_EVERY:
            self._warned[event] = self.now
            self.log("warning", event, **fields)
