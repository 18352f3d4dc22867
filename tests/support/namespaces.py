"""A PID namespace in which a test chooses each worker's process id."""

import asyncio
import ctypes
import os
import signal
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support.caches import Kv
from tests.support.forks import forks, preload
from tests.support.remote import SHAPE, Child, Remote, become_first, serve

preload(__name__)

_MOST_WORKERS = 3
_NEW_MOUNT_NAMESPACE, _ALL_PRIVATE = 0x20000, 0x44000


def _mount_own_proc():
    """UCX looks a process up there by its id, as akv does."""
    libc = ctypes.CDLL(None)
    return not (
        libc.unshare(_NEW_MOUNT_NAMESPACE)
        or libc.mount(None, b"/", None, _ALL_PRIVATE, None)
        or libc.mount(b"proc", b"/proc", b"proc", 0, None)
    )


def _fork_on_request(requests, pipes):
    """As a fork server does, so that every worker has its cache at the same address."""
    proc = os.open("/proc", os.O_RDONLY)
    requests.send(allowed := become_first([requests, *pipes]) and _mount_own_proc())
    if not allowed:
        return
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # a dead worker's id is free at once
    torch.set_num_threads(1)  # a pool of threads would not survive a fork
    kv = Kv(**SHAPE)
    for pipe in pipes:
        if (pid := requests.recv()) is None:
            return
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))  # this namespace's own
        if not os.fork():
            for other in {*pipes} - {pipe}:
                other.close()
            serve(pipe, partial(Remote, kv, proc))
            os._exit(0)
        pipe.close()
    requests.recv()  # the namespace ends with this process


class _Outside:
    """A worker's process, as it is seen from outside the namespace."""

    pid = None

    def is_alive(self):
        return Path(f"/proc/{self.pid}").exists()


@asynccontextmanager
async def pid_namespace():
    """Yield a function that starts a worker there, with the process id that it is given."""
    ours, theirs = zip(*(forks().Pipe() for _ in range(1 + _MOST_WORKERS)), strict=True)
    first = forks().Process(target=_fork_on_request, args=(theirs[0], theirs[1:]))
    await asyncio.to_thread(first.start)
    for pipe in theirs:
        pipe.close()
    requests, pipes = ours[0], iter(ours[1:])

    async def start(pid, path, **options):
        requests.send(pid)
        child = Child(next(pipes), process := _Outside())
        child.endpoint, process.pid = await child.call("start", shape=SHAPE, path=path, **options)
        child.pid = process.pid
        return child

    async with AsyncExitStack() as stack:
        for pipe in ours:
            stack.callback(pipe.close)
        stack.push_async_callback(asyncio.to_thread, first.join)
        if not await asyncio.to_thread(requests.recv):
            pytest.skip("this machine does not allow a PID namespace")
        stack.callback(requests.send, None)
        yield start
