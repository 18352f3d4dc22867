"""Making a burst of lookups, fetches and publishes take turns, on the loop and at each tier."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from contextvars import Context
from itertools import islice
from typing import Self

import anyio

_SECONDS = 0.003  # of tasks' work in one turn
_AT_ONCE = 24  # callbacks that run in one turn, and again tasks that are woken


class LoopBudget:
    """Lets work go on at once while this turn has time left, and otherwise queues it in order.

    Yielding after each piece of work would not be enough, since a thousand tasks would still run a
    thousand pieces in one turn.
    """

    def __init__(self) -> None:
        self._until: float | None = None  # when this turn's time is up, once some has been used
        self._called = 0
        self._renewing = False
        self._last = 0  # the id of the task that went last, which may go on while there is time
        self._tasks = OrderedDict[int, asyncio.Future[None]]()  # each keeps its place until it goes
        self._callbacks = deque[Callable[[], object]]()

    async def turn(self) -> None:
        """Return when the caller may do a piece of work of up to about a millisecond."""
        task = id(asyncio.current_task())
        if (self._tasks and task != self._last) or not self._has_time():
            try:
                while task not in self._tasks or not self._has_time():
                    self._tasks[task] = woken = asyncio.get_running_loop().create_future()
                    await woken
            finally:
                self._tasks.pop(task, None)
        self._last = task

    def soon(self, callback: Callable[[], object]) -> None:
        """Call `callback` now or, if many came before it, in a later turn."""
        self._renew_soon()
        if self._callbacks or self._called >= _AT_ONCE:
            self._callbacks.append(callback)
        else:
            self._called += 1
            callback()

    def _has_time(self) -> bool:
        now = time.monotonic()
        if self._until is None:
            self._until = now + _SECONDS
            self._renew_soon()
        return now <= self._until

    def _renew_soon(self) -> None:
        if not self._renewing:
            asyncio.get_running_loop().call_soon(self._renew, context=Context())
            self._renewing = True

    def _renew(self) -> None:
        self._until, self._called, self._renewing = None, 0, False
        if self._tasks or self._callbacks:
            self._renew_soon()
        for woken in islice(self._tasks.values(), _AT_ONCE):
            if not woken.done():
                woken.set_result(None)
        while self._callbacks and self._called < _AT_ONCE:
            self._called += 1
            self._callbacks.popleft()()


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
