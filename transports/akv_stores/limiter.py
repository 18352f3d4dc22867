"""Waiting for a store that is busy, and giving up on one that is silent."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

T = TypeVar("T")

_MOST_FAILURES = 32  # in a row, among the requests of one call


class CallLimiter:
    """Lets a few calls run at once, in the order in which they came, each with a timeout.

    A call's timeout starts when the call is made. It starts again whenever another call succeeds
    while this one is still queued. So a queue of any length is served, and the whole queue fails
    within one timeout if the store hangs.
    """

    def __init__(self, width: int, timeout: float) -> None:
        self._free, self._starting = asyncio.Semaphore(width), asyncio.Lock()
        self._timeout, self._succeeded = timeout, -math.inf

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        asked = asyncio.get_running_loop().time()
        async with self._free, self._timed(asked):
            yield

    async def each(self, count: int, request: Callable[[int], Awaitable[T]]) -> list[T | OSError]:
        """Run `request` for each index below `count`, ahead of any that a later `each` makes.

        The result of a request that raises `OSError` is that error, and the others go on.

        Raises:
            BaseExceptionGroup: A request was late or raised anything else, or so many have failed
                that the store must be at fault. The others have been cancelled.
        """
        asked, tasks = asyncio.get_running_loop().time(), list[asyncio.Task[T | OSError]]()
        failures = 0

        async def run(index: int) -> T | OSError:
            nonlocal failures
            try:
                async with self._timed(asked):
                    result = await request(index)
            except OSError as error:
                failures += 1
                if isinstance(error, TimeoutError) or failures >= _MOST_FAILURES:
                    raise
                return error
            failures = 0
            return result

        async with asyncio.TaskGroup() as group, self._starting:
            for index in range(count):
                await self._free.acquire()
                try:
                    tasks.append(task := group.create_task(run(index)))
                    task.add_done_callback(lambda _: self._free.release())
                except BaseException:
                    self._free.release()
                    raise
                await asyncio.sleep(0)  # the loop starts one request at each of its turns
        return [task.result() for task in tasks]

    @asynccontextmanager
    async def _timed(self, asked: float) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        if (deadline := max(asked, self._succeeded) + self._timeout) <= loop.time():
            raise TimeoutError
        async with asyncio.timeout_at(deadline):
            yield
        self._succeeded = loop.time()
