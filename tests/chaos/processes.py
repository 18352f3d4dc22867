"""Child processes that start quickly, speak lines of JSON, and cannot outlive their parent."""

import asyncio
import fcntl
import json
import multiprocessing
import os
import pkgutil
import signal
import socket
from contextlib import suppress
from pathlib import Path

from tests.support.forks import forks, preload

preload("tests.chaos.worker")


def shared_path(descriptor):
    """A name by which children can open one of our files that has no other, and so leaves none."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def run_once(function, *arguments):
    """Call a function, named as "module:name", in a child."""
    process = forks().Process(target=_call, args=(function, *arguments))
    process.start()
    process.join()
    if process.exitcode:
        raise RuntimeError(f"{function} failed")


class Line:
    """One end of a socket that carries JSON objects."""

    def __init__(self, end):
        self._end = end
        self._unsent = bytearray()
        self._loop = asyncio.get_running_loop()
        end.setblocking(False)

    def post(self, **message):
        """Never waits, since the other end may be frozen."""
        self._unsent += json.dumps(message).encode() + b"\n"
        self._flush()

    async def __aiter__(self):
        rest = b""
        with suppress(ConnectionResetError):  # raised only after all that was sent has been read
            while data := await self._loop.sock_recv(self._end, 1 << 16):
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    yield json.loads(line)

    def close(self):
        self._loop.remove_writer(self._end)
        self._end.close()

    def _flush(self):
        try:
            del self._unsent[: self._end.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # the other end has gone, which the reader will find
            self._unsent.clear()
            if self._end.fileno() < 0:
                return
        if self._unsent:
            self._loop.add_writer(self._end, self._flush)
        else:
            self._loop.remove_writer(self._end)


class Child:
    """Calls the function named `target` with a socket. Its output is kept, unless `verbose`."""

    def __init__(self, target, *arguments, verbose=False):
        self._output = open(os.memfd_create("output"), "rb")  # noqa: SIM115 - read after the end
        output = None if verbose else shared_path(self._output.fileno())
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = forks().Process(
                target=_run, args=(target, theirs, arguments, output), daemon=True
            )
            self._process.start()
        self.pid = self._process.pid
        self.line = Line(ours)

    def signal(self, number):
        if self._process.exitcode is None:  # afterwards the id may be another process's
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def halted(self):
        """Return once no thread runs. A signal takes effect some time after it is sent."""
        while not halted(self.pid):  # noqa: ASYNC110
            await asyncio.sleep(0.001)

    async def exit_status(self):
        while self._process.exitcode is None:  # noqa: ASYNC110
            await asyncio.sleep(0.002)
        return self._process.exitcode

    def last_words(self, size=4000):
        start = max(0, os.fstat(self._output.fileno()).st_size - size)
        return os.pread(self._output.fileno(), size, start).decode(errors="replace")

    def close(self):
        self.signal(signal.SIGKILL)
        self._process.join()
        self.line.close()


def halted(pid):
    try:
        stats = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat")]
    except OSError:  # a thread has just ended
        return False
    return all(stat.rpartition(") ")[2][0] in "TZX" for stat in stats)


def _run(target, end, arguments, output):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    _die_with_parent()
    if output is not None:
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 2)
    os.dup2(2, 1)  # the parent's standard output is for its report
    _call(target, end, *arguments)


def _call(function, *arguments):
    pkgutil.resolve_name(function)(*arguments)


def _die_with_parent():
    """Have the kernel send SIGKILL when the parent's pipe closes: a frozen child cannot look."""
    parent = multiprocessing.parent_process()
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if not parent.is_alive():
        os._exit(1)
