"""A worker in a process of its own, which a test may freeze or kill."""

import asyncio
import ctypes
import os
import signal
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import pytest

import akv
from tests.support.caches import SCOPE, Kv
from tests.support.forks import forks, preload
from tests.support.gate import Gate, install
from tests.support.workers import Worker, options_for, until

preload(__name__)

SHAPE = {"pages": 256, "page_tokens": 16, "heads": 4, "dim": 128}  # written in place
_NEW_USER_AND_PID_NAMESPACES = 0x10000000 | 0x20000000


class _Freezer(list):
    def append(self, ranges):
        super().append(ranges)
        if len(self) == 1:
            os.kill(os.getpid(), signal.SIGSTOP)


class _Remote:
    """What runs in the child."""

    async def start(self, shape, path, listen="tcp://127.0.0.1:0", **settings):
        self._gate = Gate()
        install(lambda: self._gate)
        kv, self._exits, settings = Kv(**shape), AsyncExitStack(), akv.Settings(**settings)
        runtime = akv.Runtime(
            kv.cache, SCOPE, listen=listen, settings=settings, **options_for(path)
        )
        self._worker = Worker(kv, await self._exits.enter_async_context(runtime))
        return runtime.endpoint, int(os.readlink("/proc/self"))

    async def freeze_at_next_write(self):
        """Stop the whole process between deciding to submit and submitting."""
        self._gate.writes = _Freezer()

    async def send(self, ticket):
        self._transfer = self._worker.send(ticket, aux=os.getpid())

    async def deafen(self):
        self._gate.deafen()

    async def receive(self, ticket, pages=None, **options):
        await self._worker.runtime.connect(ticket.source)
        self._transfer = self._worker.receive(ticket, pages, **options)
        await self._worker.runtime.connect(ticket.source)

    async def received(self):
        await self._transfer
        return self._worker.holds(self._transfer.ticket)

    async def released(self):
        await self._transfer.released()

    async def stop(self):
        await self._exits.aclose()


def _main(pipe, kind, own_namespace):
    async def serve():
        served = kind()
        with suppress(EOFError):
            while True:
                method, arguments = await _next(pipe)
                pipe.send(await getattr(served, method)(**arguments))

    if own_namespace:
        if ctypes.CDLL(None).unshare(_NEW_USER_AND_PID_NAMESPACES):
            pipe.send(None)
            return
        for _ in range(2):  # the namespace's first process could not stop itself
            if child := os.fork():
                pipe.close()
                os.waitpid(child, 0)
                os._exit(0)
    asyncio.run(serve())


async def _next(pipe):
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pipe, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(pipe)
    return pipe.recv()


class Child:
    def __init__(self, pipe, process):
        self._pipe, self._process = pipe, process
        self.endpoint, self.pid, self.killed = None, process.pid, False

    async def call(self, method, **arguments):
        self._pipe.send((method, arguments))
        return await _next(self._pipe)

    @property
    def frozen(self):
        return Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2][0] == "T"

    def ticket(self, key, tokens=100, **fields):
        return akv.Ticket(key, source=self.endpoint, tokens=tokens, **fields)

    async def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)
        await until(lambda: self.frozen)

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    async def kill(self):
        if not self.killed and self._process.is_alive():
            os.kill(self.pid, signal.SIGKILL)
        self.killed = True
        await until(lambda: not self._process.is_alive())

    async def stall_a_write(self, decode, key="stalled", pages=None, **options):
        """Return a receive whose writer has frozen with the grant in its hand."""
        ticket = self.ticket(key)
        await self.call("freeze_at_next_write")
        await self.call("send", ticket=ticket)
        receive = decode.receive(ticket, pages, **options)
        await until(lambda: self.frozen)
        return receive


@asynccontextmanager
async def child_serving(kind, own_namespace=False):
    """Run a `kind()` in a new process. Unless it has been killed, its last call is `stop`."""
    ours, theirs = forks().Pipe()
    process = forks().Process(target=_main, args=(theirs, kind, own_namespace))
    await asyncio.to_thread(process.start)
    theirs.close()
    child = Child(ours, process)
    try:
        yield child
        if not child.killed:
            await child.call("stop")
    finally:
        await child.kill()
        ours.close()
        process.close()


@asynccontextmanager
async def remote(path, shape=SHAPE, own_namespace=False, **options):
    async with child_serving(_Remote, own_namespace) as child:
        if (started := await child.call("start", shape=shape, path=path, **options)) is None:
            pytest.skip("this machine does not allow a PID namespace")
        child.endpoint, child.pid = started
        yield child
