"""What the router knows about its workers, and which of them it prefers for a prompt."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import aclosing, suppress

import httpx

import akv

from .wire import call

MOST_AHEAD = 1  # how many more requests than the idlest a worker may have, and still be preferred
RESUBSCRIBE_AFTER = 0.5
CATCH_UP_WITHIN = 2.0


class Worker:
    def __init__(self, url: str) -> None:
        self.url = url
        self.requests: set[str] = set()  # that it is working on
        self.served = 0
        self.address: str | None = None  # its runtime's, for as long as its events arrive
        self.pages: set[bytes] = set()  # the names of those in its memory tier
        self.version = 0  # of its memory tier, when it had those pages
        self.changed = asyncio.Condition()

    def prefix(self, names: Sequence[bytes]) -> int:
        """Return how many pages long the longest prefix is that this worker has of a prompt."""
        return max((count for count, name in enumerate(names, 1) if name in self.pages), default=0)

    async def follow(self, http: httpx.AsyncClient) -> None:
        """Keep `pages` up to date. Each subscription starts with all that the worker has."""
        while True:
            with suppress(akv.AkvError):
                async with aclosing(call(http, f"{self.url}/events")) as messages:
                    async for message in messages:
                        for name, stored in message["pages"].items():
                            (self.pages.add if stored else self.pages.discard)(bytes.fromhex(name))
                        await self.update(message["address"], message["version"])
            if self.address:
                logging.warning("lost the events of %s, and forgot its pages", self.url)
            self.pages.clear()
            await self.update(None, 0)
            await asyncio.sleep(RESUBSCRIBE_AFTER)

    async def update(self, address: str | None, version: int) -> None:
        async with self.changed:
            self.address, self.version = address, version
            self.changed.notify_all()

    async def catch_up(self, version: int) -> None:
        """Wait for the events up to `version`. They have a connection of their own, and may lag."""
        with suppress(TimeoutError):
            async with asyncio.timeout(CATCH_UP_WITHIN), self.changed:
                await self.changed.wait_for(lambda: self.version >= version or not self.address)


def ranked(workers: Sequence[Worker], names: Sequence[bytes] = ()) -> list[Worker]:
    """Sort workers by the longest prefix, and then by load. Silent and overloaded ones go last.

    Without the limit on load, the first worker to store a system prompt would get every request.
    """
    least = min((len(worker.requests) for worker in workers if worker.address), default=0)

    def rank(worker: Worker) -> tuple[int, ...]:
        load = len(worker.requests)
        prefix = worker.prefix(names) if load <= least + MOST_AHEAD else 0
        return not worker.address, -prefix, load, worker.served

    return sorted(workers, key=rank)
