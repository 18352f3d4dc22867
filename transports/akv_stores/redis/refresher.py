"""Keeping what a store knows of its servers fresh, with no timer to run while it is idle."""

import asyncio
import math
from collections.abc import Awaitable, Callable

_MAX_AGE = 60.0


class Refresher:
    """Runs a job in the background, once at a time, and for at most `timeout` seconds."""

    def __init__(self, job: Callable[[], Awaitable[None]], timeout: float) -> None:
        self._job, self._timeout = job, timeout
        self._task: asyncio.Task[Exception | None] | None = None
        self._started = -math.inf

    def start(self) -> "asyncio.Task[Exception | None]":
        """Start the job unless it is running. The task gives its error. Never cancel it."""
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())
            self._started = self._task.get_loop().time()
        return self._task

    def start_if_old(self) -> None:
        if asyncio.get_running_loop().time() > self._started + _MAX_AGE:
            self.start()

    async def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> Exception | None:
        try:
            async with asyncio.timeout(self._timeout):
                await self._job()
        except Exception as error:
            return error
        return None
