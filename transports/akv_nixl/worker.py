"""The thread that owns an agent: it runs calls in turn, and drives progress in between.

An agent has no locking and its calls block. NIXL's own progress thread spins on an idle link, so it
is off, and over TCP bytes then move only while this thread calls into the agent.
"""

import asyncio
import ctypes
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from akv.backends import defer_to_loop

T = TypeVar("T")

_EMPTY_POLLS = 2  # in a row, before a nap
_TRAFFIC = 25  # times the fastest poll's cost. Cold caches and the GIL reach about 15.
# A nap in traffic would let the socket's buffer fill or run dry. So traffic buys empty polls, in
# proportion to its own cost: an interrupt that is taken for it then buys few.
_PATIENCE, _MOST_PATIENCE = 4, 0.004
_NAP_SHARE = 1 / 4  # of the time since the last traffic, which bounds the latency that naps add
_LONGEST_NAP = 0.02

_yield_core = ctypes.CDLL(None).sched_yield  # `os.sched_yield` keeps the GIL before CPython 3.12.8


class Answer(Generic[T]):
    """A result that the worker's thread gives and the loop awaits."""

    def __init__(self) -> None:
        self.future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    def give(self, result: T) -> None:
        self._resolve(self.future.set_result, result)

    def fail(self, error: Exception) -> None:
        self._resolve(self.future.set_exception, error)

    def _resolve(self, setter: Callable[[Any], None], value: object) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            self.future.get_loop().call_soon_threadsafe(
                lambda: None if self.future.cancelled() else setter(value)
            )


class Worker:
    """Polls without a pause while bytes move, ever more rarely while none do, and then not at all.

    NIXL does not say whether a poll moved bytes, but one that did takes more CPU time.

    Args:
        name: The thread's name.
        poll: Drives progress, and returns how many calls that took: 0 if nothing is awaited.
    """

    def __init__(self, name: str, poll: Callable[[], int]) -> None:
        self._poll = poll
        # Not a SimpleQueue: on CPython 3.11, its `get` can block for ever on a very short timeout.
        self._jobs: deque[Callable[[], object]] = deque()
        self._urgent: deque[Callable[[], object]] = deque()
        self._bell = threading.Lock()  # released to wake the thread
        self._turn = threading.Lock()  # held by whichever thread is calling into the agent
        self.stopped = False
        self._fastest = math.inf
        self._active = 0.0
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def call_here(self, function: Callable[[], T | None]) -> T | None:
        """Run a brief `function` on the calling thread, unless the agent is in use."""
        if self._called or not self._turn.acquire(blocking=False):
            return None
        try:
            return function()
        finally:
            self._turn.release()

    async def call(self, function: Callable[[], T], *, urgent: bool = False) -> T:
        """Run `function` on the thread, if `urgent` before others. Cancelling does not stop it."""
        answer = Answer[T]()

        def job() -> None:
            try:
                answer.give(function())
            except Exception as error:
                answer.fail(error)

        (self._urgent if urgent else self._jobs).append(job)
        self._ring()
        return await answer.future

    def post(self, function: Callable[[], object]) -> None:
        """Run `function`, which must not raise, on the thread. Polling then starts afresh."""
        self._jobs.append(function)
        self._ring()

    def give_way(self) -> None:
        """Run what is urgent. A long job calls this between its steps."""
        for _ in range(len(self._urgent)):
            self._urgent.popleft()()

    def hurry(self, nap: float) -> None:
        """Bring the naps down to about `nap` seconds."""
        since = time.monotonic() - nap / _NAP_SHARE
        if self._active < since:
            slept_long = self._active < since - nap / _NAP_SHARE
            self._active = since
            if slept_long:
                self._ring()

    def stop(self) -> None:
        """End the thread once it has run what is posted."""
        self.stopped = True
        self._ring()

    @property
    def _called(self) -> bool:
        return bool(self._jobs or self._urgent)

    def _ring(self) -> None:
        if self._bell.locked():
            self._bell.release()

    def _run(self) -> None:
        defer_to_loop()
        while self._called or not self.stopped:
            with self._turn:
                if self._called:
                    self.give_way()
                    if self._jobs:
                        self._jobs.popleft()()
                    self._active = time.monotonic()
                nap = self._progress()
            if not self._called and not self.stopped:
                self._bell.acquire(timeout=nap)

    def _progress(self) -> float:
        """Poll until the link is quiet or a job waits. Return the nap, which is -1 for no end."""
        empty, patience = 0, 0.0
        while empty < _EMPTY_POLLS or patience > 0:
            before = time.thread_time()
            if not (calls := self._poll()):
                return -1
            cost = time.thread_time() - before
            self._fastest = min(self._fastest, cost / calls or math.inf)
            if cost > _TRAFFIC * self._fastest * calls:
                empty, patience = 0, min(patience + _PATIENCE * cost, _MOST_PATIENCE)
                self._active = time.monotonic()
            else:
                empty, patience = empty + 1, patience - cost
                if empty > _EMPTY_POLLS:
                    _yield_core()  # perhaps to the gather or the scatter that the link waits for
            if self._called or self.stopped:
                return 0
        return min(max(time.monotonic() - self._active, 0) * _NAP_SHARE, _LONGEST_NAP)
