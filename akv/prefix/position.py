"""A lookup's or a fetch's place among those that run at once."""

import asyncio
from collections.abc import Sequence
from typing import Self

import anyio


class QueuePosition:
    """Each tier has a line. This has a place in that of the lowest tier that it has needed.

    So in a burst the first calls end before the last begin, and those that wait for a slow tier
    keep no others from a fast one.
    """

    def __init__(self, lines: Sequence[anyio.Semaphore]) -> None:
        self._lines, self._tier = lines, -1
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
                    await self._lines[tier].acquire()
                    self._held, self._tier = self._lines[tier], tier
