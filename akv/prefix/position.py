"""Limiting how many lookups or fetches use each tier at once."""

import asyncio
from collections.abc import Sequence
from typing import Self

import anyio


class QueuePosition:
    """A place in the queue of one tier: the slowest that this call has needed so far.

    In a burst, the first calls then finish before the last begin. Calls that wait for a slow tier
    do not keep others from a fast one.
    """

    def __init__(self, limits: Sequence[anyio.Semaphore]) -> None:
        self._limits, self._tier = limits, -1
        self._held: anyio.Semaphore | None = None
        self._moving = asyncio.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._held is not None:
            self._held.release()
            self._held = None

    async def reach(self, tier: int) -> None:
        if tier > self._tier:
            async with self._moving:
                if tier > self._tier:
                    self.__exit__()
                    await self._limits[tier].acquire()
                    self._held, self._tier = self._limits[tier], tier
