"""One direction of a store: its queues, and whether it answers."""

import math
import time
from collections import OrderedDict
from collections.abc import Sequence

import anyio

_FIRST_REST, _LONGEST_REST = 1.0, 30.0
_ASKING = 16  # calls at once that have no slot


class StoreQueue:
    """Each direction has its own, because a full disk must not stop a store's reads."""

    def __init__(self, slots: Sequence[int] = ()) -> None:
        self.free = list(slots)  # their addresses
        self.slots = anyio.Semaphore(len(slots), fast_acquire=True)
        self.asking = anyio.Semaphore(_ASKING, fast_acquire=True)
        self.waits: set[anyio.CancelScope] = set()  # for slots
        self.leased = 0  # bytes of the engine's pages
        self.overdue = 0  # calls
        self.resting_until = -math.inf
        self.advanced = -math.inf  # when the oldest open call last succeeded
        self._open = OrderedDict[object, None]()
        self._rest = 0.0
        self._failed_to_move = False

    @property
    def healthy(self) -> bool:
        return not self.overdue and time.monotonic() >= self.resting_until

    def called(self, call: object) -> None:
        self._open[call] = None

    def succeeded(self, call: object, *, moved: bool) -> None:
        """It was in time. Asking does not show that a store that failed to move bytes now can."""
        if call is next(iter(self._open)):
            self.advanced = time.monotonic()
        if moved or not self._failed_to_move:
            self._rest, self._failed_to_move = 0.0, False

    def ended(self, call: object) -> None:
        del self._open[call]

    def failed(self, *, moving: bool) -> float:
        """Rest, so that a store that is down does not cost every request its timeout.

        Return for how long, or 0 if it rests already: calls that fail together count as one.
        """
        self.turn_away()
        self._failed_to_move |= moving
        if (now := time.monotonic()) < self.resting_until:
            return 0.0
        self._rest = min(max(2 * self._rest, _FIRST_REST), _LONGEST_REST)
        self.resting_until = now + self._rest
        return self._rest

    def turn_away(self) -> None:
        """End every wait for a slot."""
        while self.waits:
            self.waits.pop().cancel()
