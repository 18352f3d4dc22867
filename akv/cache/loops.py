"""Waiting on one event loop for what another thread does.

Several runtimes may share a cache, each on a loop of its own. The events and locks of asyncio and
anyio cannot serve them, because each of those belongs to one loop.
"""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

_T = TypeVar("_T")


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> bool:
    """Schedule a call from any thread, and return false if the loop has closed."""
    try:
        loop.call_soon_threadsafe(callback)
    except RuntimeError:
        return False
    return True


def complete(future: Future[_T], work: Callable[[], _T]) -> None:
    """Do `work` on this thread and put its outcome in `future`, unless that was cancelled first."""
    if future.set_running_or_notify_cancel():
        try:
            result = work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)


class Wakeup:
    """An event that any thread may set. One task waits for it, on the loop where it was made."""

    def __init__(self) -> None:
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._event = asyncio.Event()

    def set(self) -> bool:
        """Wake the task. Return false if its loop has closed, so that it will never wake."""
        if threading.get_ident() == self._thread and self._loop.is_running():
            self._event.set()
            return True
        return call_soon(self._loop, self._event.set)

    async def wait(self) -> None:
        """Return once `set` has been called since the last wait."""
        await self._event.wait()
        self._event.clear()


class FairLock:
    """A lock that tasks of any loop take in order of arrival. Any thread may release it."""

    def __init__(self) -> None:
        self._guard = threading.RLock()
        self._line = OrderedDict[Wakeup, None]()  # the first holds the lock

    def locked(self) -> bool:
        return bool(self._line)

    async def acquire(self) -> None:
        turn = Wakeup()
        with self._guard:
            self._line[turn] = None
            if len(self._line) == 1:
                return
        try:
            await turn.wait()
        except BaseException:
            with self._guard:
                if turn is next(iter(self._line), None):
                    self.release()
                else:
                    self._line.pop(turn, None)
            raise

    def release(self) -> None:
        with self._guard:
            self._line.popitem(last=False)
            while self._line and not next(iter(self._line)).set():
                self._line.popitem(last=False)

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *_: object) -> None:
        self.release()


def on_loop(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether the caller is running on `loop`."""
    with suppress(RuntimeError):
        return asyncio.get_running_loop() is loop
    return False


def check_on_loop(loop: asyncio.AbstractEventLoop) -> None:
    if not on_loop(loop):
        raise RuntimeError("call a runtime only on the loop that entered it")
