"""Recognising a shortage of descriptors, threads or memory, and checking for one in advance."""

import errno
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from akv.backends.calls import brief, last_error

_SCARCE = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN


def shortage_of(error: BaseException | None) -> int | None:
    """Return an `errno` if `error` comes from a shortage, so that the call may work later."""
    match error:
        case MemoryError():
            return errno.ENOMEM
        case OSError() if error.errno in _SCARCE:
            return error.errno
        case RuntimeError() if str(error).startswith(("can't start new thread", "can't allocate")):
            return errno.EAGAIN  # Python has no class for a thread or a lock that it cannot make
    return None


@contextmanager
def spare_descriptors(count: int) -> Iterator[None]:
    """Hold the lowest `count` free descriptors during the block, or raise `OSError`."""
    with ExitStack() as stack:
        for _ in range(count):
            if (descriptor := brief.eventfd(0, os.EFD_CLOEXEC)) < 0:
                raise last_error()
            stack.callback(brief.close, descriptor)
        yield


def require_threads(count: int) -> None:
    """Raise `RuntimeError` unless so many more threads can run at once. This blocks."""
    over = threading.Event()
    with ExitStack() as stack:
        try:
            for _ in range(count):
                (thread := threading.Thread(target=over.wait, name="akv-trial")).start()
                stack.callback(_await_exit, thread)
        finally:
            over.set()


def _await_exit(thread: threading.Thread) -> None:
    """Wait until the kernel has dropped a thread, which counts against limits even after `join`."""
    thread.join()
    with suppress(OSError):
        while True:
            os.sched_getscheduler(thread.native_id or -1)
            time.sleep(0.0001)
