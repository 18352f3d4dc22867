"""FileThreads for calls into a file system, which may never return."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from akv.backends import defer_to_loop
from akv_stores.limiter import CallLimiter
from akv_stores.shortages import shortage_as_os_error

T = TypeVar("T")


class FileCall:
    """One job for a thread, which may use the caller's buffers only inside `with call:`.

    Outside that block, the caller gets `TimeoutError` as soon as its time is up. Inside it the
    kernel has a buffer, so the caller is kept waiting until the block ends.
    """

    def __init__(self, job: Callable[["FileCall"], object], timeout: float) -> None:
        self.future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._job: Callable[[FileCall], object] | None = job
        self._timeout = timeout
        self._busy = False

    def __enter__(self) -> None:
        self._busy = True  # set before the check, since `expire` does the two in reverse
        self.check()

    def __exit__(self, *_: object) -> None:
        self._busy = False
        self.check()

    def check(self) -> None:
        """Raise `TimeoutError` if the time is up."""
        if self._job is None:
            self._busy = False
            self._answer(self.future.set_exception, self._late())
            raise self._late()

    def expire(self) -> None:
        self._job = None
        if not self._busy and not self.future.done():
            self.future.set_exception(self._late())

    def run(self) -> None:
        if job := self._job:
            try:
                with shortage_as_os_error():
                    self._answer(self.future.set_result, job(self))
            except Exception as error:
                self._answer(self.future.set_exception, error)

    def _late(self) -> TimeoutError:
        return TimeoutError(f"the directory did not answer within {self._timeout:g} s")

    def _answer(self, setter: Callable[[Any], None], value: object) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            self.future.get_loop().call_soon_threadsafe(
                lambda: None if self.future.done() else setter(value)
            )


class FileThreads:
    """A pool of daemon threads. A standard executor would wait at exit for one that has hung."""

    def __init__(self, name: str, most: int, timeout: float) -> None:
        self._name, self._most, self._timeout = name, most, timeout
        self._calls: SimpleQueue[FileCall | None] = SimpleQueue()
        self._limiter = CallLimiter(most, timeout)
        self._idle = threading.Semaphore(0)
        self._started = 0

    async def run(self, job: Callable[[FileCall], T]) -> T:
        with shortage_as_os_error():
            call = FileCall(job, self._timeout)
            try:
                with suppress(TimeoutError):
                    async with self._limiter.take():
                        self._submit(call)
                        await asyncio.wait([call.future])
                call.expire()
                result: T = await call.future  # for as long as the kernel has a buffer
                return result
            finally:
                call.future.cancel()
                call.expire()

    def stop(self) -> None:
        for _ in range(self._started):
            self._calls.put(None)

    def _submit(self, call: FileCall) -> None:
        if self._started < self._most and not self._idle.acquire(blocking=False):
            try:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._started += 1
            except (RuntimeError, MemoryError):
                if not self._started:
                    raise
        self._calls.put(call)

    def _serve(self) -> None:
        defer_to_loop()
        while call := self._calls.get():
            with suppress(MemoryError):  # it could not even answer, so its caller times out
                call.run()
            del call
            self._idle.release()
