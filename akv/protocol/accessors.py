"""The rule that releases a transfer's pages. Sends, receives, fetches and publishes all use it."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from akv.protocol.states import PAGES, Machine, PagesEvent, PagesState

A = TypeVar("A")
_OPEN = PagesState.IDLE, PagesState.IN_USE


class Accessors(Generic[A]):
    """All that may touch one transfer's pages: its grants, its writes or its local copies.

    The pages are released when this has been closed and is empty, and at no other time. An accessor
    is added before it can touch them, and dropped only on evidence that it no longer can.
    """

    def __init__(self) -> None:
        self._machine = Machine(PAGES)
        self._accessors: dict[A, None] = {}

    def __iter__(self) -> Iterator[A]:
        """Yield the oldest first."""
        return iter(self._accessors)

    @property
    def open(self) -> bool:
        """Whether an accessor may still be added."""
        return self._machine.state in _OPEN

    @property
    def released(self) -> bool:
        return self._machine.state is PagesState.RELEASED

    def add(self, accessor: A) -> None:
        self._machine.fire(PagesEvent.ACCESSOR_ADDED)
        self._accessors[accessor] = None

    def drop(self, accessor: A) -> bool:
        """Forget an accessor that has ended, and return whether that releases the pages."""
        del self._accessors[accessor]
        if not self._accessors:
            self._machine.fire(PagesEvent.LAST_ACCESSOR_ENDED)
        return self.released

    def close(self) -> bool:
        """Allow no new accessor, and return whether that releases the pages."""
        self._machine.fire(PagesEvent.CLOSED)
        return self.released
