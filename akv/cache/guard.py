"""The lock on a cache's pages."""

import threading
from collections import deque
from collections.abc import Callable

from akv.log import log


class PageLock:
    """A reentrant lock that can put off a change which interrupts another change.

    Python can run a finalizer or a signal handler in the middle of any code. If that frees pages
    while its thread holds the lock, a plain reentrant lock would let it in to find the counts half
    updated. Such callers use `run`.
    """

    def __init__(self) -> None:
        self._lock, self._depth = threading.RLock(), 0
        self._later = deque[Callable[[], None]]()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        try:
            while self._later and not self._depth:
                self._catch_up(self._later.popleft())
        finally:
            self._lock.release()

    def run(self, change: Callable[[], None]) -> None:
        """Make a change now or, if this thread holds the lock already, when it lets go of it."""
        with self:
            if self._depth > 1:
                self._later.append(change)
            else:
                change()

    def _catch_up(self, change: Callable[[], None]) -> None:
        self._depth += 1
        try:
            change()
        except Exception as error:  # the caller of `run` has returned, so nobody can be told
            log("error", "free_failed", cause=repr(error))
        finally:
            self._depth -= 1
