"""A worker in a process of its own that really runs out of descriptors or threads."""

import os
import resource
import socket
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress

import psutil

import akv
from tests.support.forks import preload
from tests.support.remote import Remote, child_serving
from tests.support.workers import until

preload(__name__)

_LIMIT, _NOBODY = 256, 65534


@contextmanager
def only_descriptors(free):
    """Leave this many free. Use it only in a child process."""
    limits, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (_LIMIT, limits[1]))
    with suppress(OSError):
        while True:
            taken.append(os.eventfd(0))
    for _ in range(min(free, len(taken))):
        os.close(taken.pop())
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for each in taken:
            os.close(each)


@contextmanager
def no_more_threads():
    """Use it only in a child process. The limit does not bind root, so root steps down."""
    limits, users = resource.getrlimit(resource.RLIMIT_NPROC), os.getresuid()
    resource.setrlimit(resource.RLIMIT_NPROC, (0, limits[1]))
    if not os.getuid():
        os.setresuid(_NOBODY, _NOBODY, 0)
    try:
        yield
    finally:
        os.setresuid(*users)
        resource.setrlimit(resource.RLIMIT_NPROC, limits)


def listening():
    """Return the addresses of this process's TCP listeners."""
    sockets = psutil.Process().net_connections("tcp")
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


def rotate(runtime):
    """Replace its agents, as a cache that grows does."""
    with runtime._lifetime.peers._driver.step() as core:
        core.renew()


async def outcome_of(transfer):
    """Wait for the release, and return the error if there is one."""
    await transfer.released()
    try:
        await transfer
    except akv.AkvError as error:
        return error
    return None


class Short(Remote):
    async def run_short(self, free):
        self._shortage = ExitStack()
        self._shortage.enter_context(only_descriptors(free))

    async def run_out_of_threads(self):
        self._shortage = ExitStack()
        self._shortage.enter_context(no_more_threads())

    async def start(self, **options):
        started = await super().start(**options)
        self._not_ucx = listening()
        return started

    async def fail_an_accept(self):
        """Call its own UCX while no descriptor is free, and return once that has hung up."""
        (address,) = listening() - self._not_ucx
        with socket.socket() as caller, only_descriptors(0), suppress(ConnectionResetError):
            caller.connect(address)
            caller.recv(1)
        await until(lambda: address not in listening())

    async def recover(self):
        self._shortage.close()

    async def rotate(self):
        rotate(self._worker.runtime)

    async def revoked(self):
        await until(lambda: self._gate.revoked)

    async def begin(self, ticket, sends, timeout=None):
        start = self._worker.send if sends else self._worker.receive
        self._transfer = start(ticket, timeout=timeout)

    async def stop(self):
        await super().stop()
        return self._worker.runtime.closed_clean


@asynccontextmanager
async def short_worker(path, **options):
    async with child_serving(Short) as child:
        child.endpoint, child.pid = await child.call("start", shape={}, path=path, **options)
        yield child
