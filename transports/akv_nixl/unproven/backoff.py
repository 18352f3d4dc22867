"""Keeping a receiver that cannot be reached from costing the sender one agent after another."""

import time

_FIRST_PAUSE = 10.0  # seconds
_MOST_RECORDS = 1024  # a receiver that has gone for good is never reached again


class ProbeBackoff:
    """Delays new probes of a receiver whose last probes have failed inside NIXL.

    Each such failure costs the sender its agent. The first is forgiven, because libfabric may blame
    the wrong peer. After that the pause doubles with no limit, because each try may leave a thread
    and its pinned memory behind.
    """

    def __init__(self) -> None:
        self._records: dict[str, tuple[int, float]] = {}  # failures, and the time of the last

    def require_turn(self, receiver: str) -> None:
        failures, last = self._records.get(receiver, (0, 0.0))
        wait = last + _FIRST_PAUSE * 2 ** (failures - 2) - time.monotonic()
        if failures > 1 and wait > 0:
            raise ConnectionError(
                f"NIXL has failed to reach this receiver {failures} times, "
                f"and will try again in {wait:.0f} s"
            )

    def failed(self, receiver: str) -> None:
        failures, _ = self._records.pop(receiver, (0, 0.0))
        self._records[receiver] = failures + 1, time.monotonic()
        if len(self._records) > _MOST_RECORDS:
            del self._records[next(iter(self._records))]  # whose last failure is the oldest

    def reached(self, receiver: str) -> None:
        self._records.pop(receiver, None)
