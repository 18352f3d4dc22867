"""Threads for copies that may never end, as when a device has failed for good."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from queue import SimpleQueue
from typing import Any

from akv.backends import defer_to_loop


class DaemonExecutor(Executor):
    """A thread pool that, unlike `ThreadPoolExecutor`, does not keep the process from exiting.

    Only one thread may submit work. The pool's threads start as they are needed.
    """

    def __init__(self, most: int, name: str) -> None:
        self._most, self._name, self._threads = most, name, 0
        self._work = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()
        self._unfinished: set[Future[Any]] = set()

    def submit(self, work: Callable[[], Any], /) -> Future[Any]:  # type: ignore[override]
        """Queue `work`. If no new thread can be started, the work waits for a running one.

        Raises:
            RuntimeError, MemoryError: No thread is running, and none could start. Nothing was
                queued.
        """
        if self._threads <= len(self._unfinished) and self._threads < self._most:
            try:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._threads += 1
            except (RuntimeError, MemoryError):
                if not self._threads:
                    raise
        self._unfinished.add(answer := Future[Any]())
        answer.add_done_callback(self._unfinished.discard)
        self._work.put((answer, work))
        return answer

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Have each thread end after the work that is queued. It never waits."""
        for _ in range(self._threads):
            self._work.put(None)

    def _serve(self) -> None:
        defer_to_loop()
        while self._run(self._work.get()):
            pass  # a separate call drops each item's references before the next wait

    @staticmethod
    def _run(item: tuple[Future[Any], Callable[[], Any]] | None) -> bool:
        if item is not None and item[0].set_running_or_notify_cancel():
            answer, work = item
            try:
                answer.set_result(work())
            except Exception as error:
                answer.set_exception(error)
        return item is not None
