"""Seeing a peer's process exit, where it shares this kernel and this PID namespace."""

import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from akv.backends.shortages import shortage_of
from akv.log import log
from akv.protocol.messages import ProcessId

_RETRY_AFTER = 0.5


def this_process() -> ProcessId | None:
    """Identify this process, or return nothing if /proc cannot. Peers then cannot see it exit."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return ProcessId(boot, os.readlink("/proc/self/ns/pid"), os.getpid(), _start_time("self"))
    except OSError as error:
        if shortage_of(error):  # or one bad moment would hide this process for good
            raise
        return None


class ExitWatcher:
    """Reports a peer's exit, but only through a pidfd that was opened while the peer was alive.

    A process id that is missing or has another start time proves nothing, since /proc or the clock
    may belong to another namespace.
    """

    def __init__(
        self,
        tasks: TaskGroup,
        on_exit: Callable[[str], Awaitable[None]],
        on_watched: Callable[[str], None],
    ) -> None:
        self._tasks, self._on_exit, self._on_watched = tasks, on_exit, on_watched
        self._watches: dict[str, anyio.CancelScope] = {}

    def watch(self, incarnation: str, process: ProcessId) -> bool:
        """Return whether its exit will be seen. After a shortage, `on_watched` says so later."""
        if process.pid == os.getpid():
            return True
        scope = self._watches[incarnation] = anyio.CancelScope()
        try:
            pidfd = _open_pidfd(process)
        except (OSError, AttributeError) as error:  # some builds of Python have no pidfd_open
            log("info", "peer_not_watched", incarnation=incarnation, cause=str(error))
            if shortage_of(error):
                self._tasks.start_soon(self._try_later, incarnation, process, scope)
            return False
        self._tasks.start_soon(self._wait, incarnation, pidfd, scope)
        return True

    def unwatch(self, incarnation: str) -> None:
        if scope := self._watches.pop(incarnation, None):
            scope.cancel()

    async def _try_later(
        self, incarnation: str, process: ProcessId, scope: anyio.CancelScope
    ) -> None:
        with scope:
            await anyio.sleep(_RETRY_AFTER)
        if not scope.cancel_called and self.watch(incarnation, process):
            self._on_watched(incarnation)

    async def _wait(self, incarnation: str, pidfd: int, scope: anyio.CancelScope) -> None:
        try:
            with scope:
                await anyio.wait_readable(pidfd)
                await self._on_exit(incarnation)
        finally:
            os.close(pidfd)


def _open_pidfd(process: ProcessId) -> int:
    with ExitStack() as on_error:
        pidfd = os.pidfd_open(process.pid)
        on_error.callback(os.close, pidfd)
        if _start_time(str(process.pid)) != process.started:
            raise ProcessLookupError(f"process {process.pid} started at another time")
        on_error.pop_all()
    return pidfd


def _start_time(pid: str) -> int:
    after_name = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2]
    return int(after_name.split()[19])
