"""The thread that owns an agent: it runs calls in turn, and drives progress in between.

An agent has no locking and its calls block. NIXL's own progress thread spins on an idle link, so it
is off, and over TCP bytes then move only while this thread calls into the agent.
"""

import asyncio
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_EMPTY_POLLS = 12  # in a row, before a nap
_SLOW = 2.5  # times the fastest poll seen
_SLOW_POLLS = 3  # in one burst, to count as traffic: one or two may be cold caches or the GIL
_NAP_SHARE = 1 / 8  # of the time since the last traffic, which bounds the latency that naps add
_LONGEST_NAP = 0.02


class Worker:
    """Polls without a pause while bytes move, ever more rarely while none do, and then not at all.

    NIXL does not say whether a poll moved bytes, but one that did takes more CPU time.

    Args:
        name: The thread's name.
        poll: Drives progress, and returns how many calls that took: 0 if nothing is awaited.
    """

    def __init__(self, name: str, poll: Callable[[], int]) -> None:
        self._poll = poll
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._fastest = math.inf
        self._active = 0.0
        threading.Thread(target=self._run, name=name, daemon=True).start()

    async def call(self, function: Callable[[], T]) -> T:
        """Run `function` on the thread. Cancelling this does not stop one that has begun."""
        future: Future[T] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self._jobs.put(job)
        return await asyncio.wrap_future(future)

    def post(self, function: Callable[[], object]) -> None:
        """Run `function`, which must not raise, on the thread. Polling then starts afresh."""
        self._jobs.put(function)

    def stop(self) -> None:
        self._jobs.put(None)

    def _run(self) -> None:
        while True:
            nap = self._progress()
            try:
                job = self._jobs.get(timeout=nap)
            except queue.Empty:
                continue
            if job is None:
                return
            job()
            del job  # or its arrays would live for as long as the thread is idle
            self._active = time.monotonic()

    def _progress(self) -> float | None:
        """Poll until the link is quiet or a job arrives. Return how long to wait for a job."""
        empty = slow = 0
        while empty < _EMPTY_POLLS:
            before = time.thread_time()
            if not (calls := self._poll()):
                return None
            cost = (time.thread_time() - before) / calls
            self._fastest = min(self._fastest, cost) if cost else self._fastest
            if cost > _SLOW * self._fastest:
                empty, slow = 0, slow + 1
            else:
                empty += 1
            if not self._jobs.empty():
                return 0
        now = time.monotonic()
        if slow >= _SLOW_POLLS:
            self._active = now
        return min((now - self._active) * _NAP_SHARE, _LONGEST_NAP)
