"""The lock on a cache's pages."""

import threading
from collections import deque
from collections.abc import Callable

from akv.log import log


class PageLock:
    """A reentrant lock that also keeps a finalizer from changing what its thread is changing.

    The garbage collector runs finalizers in the middle of any code, and so does Python a signal's
    handler. One that frees pages would otherwise find the lock its own, and the counts half made.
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
        """Make a change now or, if this thread is within another, as soon as that is over."""
        with self:
            if self._depth > 1:
                self._later.append(change)
            else:
                change()

    def _catch_up(self, change: Callable[[], None]) -> None:
        self._depth += 1
        try:
            change()
        except Exception as error:  # its caller has returned, and this one has no part in it
            log("error", "free_failed", cause=repr(error))
        finally:
            self._depth -= 1
