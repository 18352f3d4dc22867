"""Deadlines, on a clock that the caller supplies."""

import heapq
import itertools
import math
from collections.abc import Callable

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
