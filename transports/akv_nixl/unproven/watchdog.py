"""A thread for calls that may never return."""

import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from akv.backends import defer_to_loop

T = TypeVar("T")

_PATIENCE = 5.0  # seconds for a call
_GLANCE = 0.001


class WatchedThread:
    """Runs an agent's calls on a thread of their own, and gives that up if a call overruns.

    With libfabric, some calls wait for the peer, and spin without end if the peer has died. On a
    copy thread, such a call would hold every request's pages. Here it costs only this thread.

    Attributes:
        stuck: A call has overrun, and the thread is given no more.
    """

    def __init__(self, name: str) -> None:
        self.stuck, self._due = False, math.inf
        self._calls = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        self._check()
        self._calls.put((function, future := Future[T]()))
        return future

    def has_run(self, future: Future[Any]) -> bool:
        """Wait briefly for a call. Raise `TimeoutError` if the thread is stuck in any call."""
        if wait([future], _GLANCE).done:
            return True
        self._check()
        return False

    def end(self, last: Callable[[], object]) -> None:
        """Have the thread run `last` and end. Wait for that, unless the thread gets stuck."""
        self._calls.put((last, Future()))
        self._calls.put(None)
        with suppress(TimeoutError):
            while self._thread.is_alive():
                self._check()
                self._thread.join(_PATIENCE / 10)

    def _check(self) -> None:
        if not self.stuck and time.monotonic() > self._due:
            self.stuck, thread = True, self._thread
            with suppress(OSError):  # it may spin, so it gets only cores that are idle
                os.sched_setscheduler(thread.native_id or -1, os.SCHED_IDLE, os.sched_param(0))
            message = "a call into NIXL has taken over %g s, so its thread %s is left behind"
            logging.getLogger("akv").warning(message, _PATIENCE, thread.name)
        if self.stuck:
            raise TimeoutError("a call into NIXL has not returned")

    def _serve(self) -> None:
        defer_to_loop()
        for function, future in iter(self._calls.get, None):
            self._due = time.monotonic() + _PATIENCE
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error.with_traceback(None))  # whose frames hold the agent
            self._due = math.inf
