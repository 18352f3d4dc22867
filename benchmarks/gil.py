"""Keeping the GIL as an engine's Python code does, without needing a core for it."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from akv.backends.calls import brief


def hold() -> None:
    """Keep the GIL for a millisecond."""
    brief.usleep(1000)


@contextmanager
def waking_at_once() -> Iterator[None]:
    """Where it is allowed, schedule this thread as if it had a core of its own."""
    before = os.sched_getscheduler(0), os.sched_getparam(0)
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(1))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, *before)


@contextmanager
def held(since: float = 0.0) -> Iterator[None]:
    """Run a thread that keeps the GIL, from the time `since` of the monotonic clock."""

    def run() -> None:
        with waking_at_once():
            time.sleep(max(since - time.monotonic(), 0))
            while not over.is_set():
                hold()

    over = threading.Event()
    (thread := threading.Thread(target=run, name="akv-bench-gil")).start()
    try:
        yield
    finally:
        over.set()
        thread.join()
