"""Worker processes that start quickly, as forks of a server, and that may be frozen.

Importing torch takes seconds, and minutes on a slow machine, so a fork server does it once. The
server makes no call into CUDA or UCX, neither of which survives a fork.
"""

import asyncio
import fcntl
import multiprocessing
import os
import pkgutil
import signal
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import cast

import anyio
import psutil

from akv.cli.children import LONGEST_LINE, ChildError, WorkerProcess, answer_calls

_FORKS = multiprocessing.get_context("forkserver")
_TICK = 0.002


class _ForkedSubprocess:
    """A fork, with as much of an `asyncio` subprocess as a `WorkerProcess` needs."""

    def __init__(
        self, process: BaseProcess, stdout: asyncio.StreamReader, stdin: asyncio.StreamWriter
    ) -> None:
        self.stdout, self.stdin, self._process = stdout, stdin, process
        self.pid = cast("int", process.pid)

    async def wait(self) -> int:
        while (status := self._process.exitcode) is None:
            await anyio.wait_readable(self._process.sentinel)
        return status


class Fork(WorkerProcess):
    """A worker that may freeze itself. psutil thaws it, and never signals a reused process id."""

    def __init__(self, name: str, process: _ForkedSubprocess) -> None:
        super().__init__(name, process)
        self._system = psutil.Process(process.pid)

    async def frozen(self) -> None:
        """Return once every one of its threads has stopped."""
        while not self._is_frozen():  # noqa: ASYNC110 - only its parent, the fork server, is told
            await asyncio.sleep(_TICK)

    def thaw(self) -> None:
        with suppress(psutil.NoSuchProcess):  # the next call says so
            self._system.resume()

    def _is_frozen(self) -> bool:
        try:
            threads = [psutil.Process(thread.id) for thread in self._system.threads()]
            return all(thread.status() == psutil.STATUS_STOPPED for thread in threads)
        except psutil.NoSuchProcess:  # one of its threads may have ended
            if self._system.is_running():
                return False
            raise ChildError(f"the {self.name} process has exited") from None


@asynccontextmanager
async def fork(
    name: str, module: str, class_name: str, env: Mapping[str, str]
) -> AsyncIterator[Fork]:
    """Serve an object of the class in a new process, which dies on exit or with this process."""
    _start_server(module)
    ours, theirs = socket.socketpair()
    watched, lifeline = _FORKS.Pipe(duplex=False)
    with ours, lifeline:
        with theirs, watched:
            process = _FORKS.Process(
                target=_serve, args=(f"{module}:{class_name}", dict(env), theirs, watched)
            )
            try:  # the first fork waits for the server's imports
                await anyio.to_thread.run_sync(process.start, abandon_on_cancel=True)
            except (OSError, EOFError) as error:
                raise ChildError(f"the {name} process did not start: {error}") from None
        try:
            reader, writer = await asyncio.open_connection(sock=ours, limit=LONGEST_LINE)
            try:
                yield Fork(name, _ForkedSubprocess(process, reader, writer))
            finally:
                writer.transport.abort()
        finally:
            process.kill()
            process.join()


def _start_server(module: str) -> None:
    """Start the fork server unless it runs, and do not wait for its imports."""
    _FORKS.set_forkserver_preload([module])
    resource_tracker.ensure_running()  # first, because starting it unblocks the signal below
    # The server inherits the signal mask and the variable. The mask keeps Ctrl-C for this process.
    # The variable keeps a folder named `torch` in the current directory from being imported.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    before = os.environ.get("PYTHONSAFEPATH")
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        forkserver.ensure_running()
    except OSError as error:
        raise ChildError(f"no socket could be made in TMPDIR for the workers: {error}") from None
    finally:
        del os.environ["PYTHONSAFEPATH"]
        os.environ.update({} if before is None else {"PYTHONSAFEPATH": before})
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _serve(
    worker_class: str, env: dict[str, str], calls: socket.socket, lifeline: Connection
) -> None:
    os.setsid()  # Ctrl-C is for the command, which then ends its workers
    _die_with(lifeline)
    os.environ.clear()
    os.environ.update(env)
    os.dup2(2, 1)  # whatever a library prints must not pass for the command's result

    async def serve() -> None:
        reader, writer = await asyncio.open_connection(sock=calls, limit=LONGEST_LINE)
        await answer_calls(pkgutil.resolve_name(worker_class)(), reader, writer.write)

    asyncio.run(serve())


def _die_with(lifeline: Connection) -> None:
    """Have the kernel kill this process, frozen or not, when the pipe's other end closes.

    `PR_SET_PDEATHSIG` would watch the fork server, which lives for as long as any of its children.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if lifeline.poll():  # it has closed already
        signal.raise_signal(signal.SIGKILL)
