"""Resting a store that fails, so that it does not cost every request its timeout."""

import math
import time
from collections import OrderedDict

_FIRST_REST, _LONGEST_REST = 1.0, 30.0


class CircuitBreaker:
    """A store has one for fetches and one for publishes, so that a full disk stops no reads."""

    def __init__(self) -> None:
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
        """Note a call that was in time."""
        if call is next(iter(self._open)):
            self.advanced = time.monotonic()
        self.recovered(moved=moved)

    def recovered(self, *, moved: bool) -> None:
        """Make the next rest short again. Only what `moved` bytes clears a failure to move any."""
        if moved or not self._failed_to_move:
            self._rest, self._failed_to_move = 0.0, False

    def ended(self, call: object) -> None:
        del self._open[call]

    def failed(self, *, moving: bool) -> float:
        """Start a rest, and return its length. Return 0 if the store is resting already.

        Calls that fail together therefore count as one failure.
        """
        self._failed_to_move |= moving
        if (now := time.monotonic()) < self.resting_until:
            return 0.0
        self._rest = min(max(2 * self._rest, _FIRST_REST), _LONGEST_REST)
        self.resting_until = now + self._rest
        return self._rest
