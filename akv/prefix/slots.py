"""The staging slots of one store. A store reads and writes only these, and never the pages."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import anyio

from akv.ticket import Ticket


@dataclass(eq=False)
class StoreSlot:
    """Room for one batch. It is free once its job, its store call and its copy have let go."""

    address: int
    ticket: Ticket
    on_free: Callable[[int], None]
    holders: int = 1
    lent: float = field(default_factory=time.monotonic)

    def keep(self) -> None:
        self.holders += 1

    def let_go(self) -> None:
        self.holders -= 1
        if not self.holders:
            self.on_free(self.address)


class SlotPool:
    """The slots for a store's fetches, or for its publishes. Reserve one, and `use` it at once."""

    def __init__(self, addresses: Sequence[int] = ()) -> None:
        self.free = list(addresses)
        self._unreserved = anyio.Semaphore(len(addresses), fast_acquire=True)
        self._waits: set[anyio.CancelScope] = set()

    async def reserve(self) -> bool:
        """Wait for a slot. Return false if the wait was turned away, because the store failed."""
        with anyio.CancelScope() as scope:
            self._waits.add(scope)
            try:
                await self._unreserved.acquire()
            finally:
                self._waits.discard(scope)
        return not scope.cancelled_caught

    def reserve_if_free(self) -> bool:
        if spare := bool(self._unreserved.value):
            self._unreserved.acquire_nowait()
        return spare

    @contextmanager
    def use(self, ticket: Ticket) -> Iterator[StoreSlot]:
        slot = StoreSlot(self.free.pop(), ticket, self._give_back)
        try:
            yield slot
        finally:
            slot.let_go()

    def turn_away(self) -> None:
        """End every wait for a slot."""
        while self._waits:
            self._waits.pop().cancel()

    def _give_back(self, address: int) -> None:
        self.free.append(address)
        self._unreserved.release()
