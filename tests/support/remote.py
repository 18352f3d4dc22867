"""A worker in a process of its own, which a test may freeze or kill."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

import akv
from tests.chaos.network import enter
from tests.support.caches import SCOPE, Kv
from tests.support.forks import forks, preload
from tests.support.gate import Gate, install
from tests.support.workers import Worker, options_for, until

preload(__name__)

SHAPE = {"pages": 256, "page_tokens": 16, "heads": 4, "dim": 128}  # a range is 32 KiB
_NEW_USER_AND_PID_NAMESPACES = 0x10000000 | 0x20000000


class Freezer(list):
    """As a gate's `writes`, it stops the process when one is about to be submitted."""

    def __init__(self, after=0):
        super().__init__()
        self._after = after

    def append(self, write):
        super().append(write)
        if len(self) == self._after + 1:
            print(f"freezing before a write over {write.path}", file=sys.stderr, flush=True)
            signal.raise_signal(signal.SIGSTOP)  # at this thread, which `kill` would let run on


class Remote:
    """What runs in the child."""

    def __init__(self, kv=None, proc=None):
        """`proc` is a descriptor of the test's /proc, if this process has mounted another."""
        self._kv, self._proc = kv, proc or os.open("/proc", os.O_RDONLY)

    async def start(self, shape, path, with_writer=False, **options):
        self._gate = Gate(with_writer=with_writer)
        install(lambda: self._gate)
        names = options.keys() & akv.Settings.__dataclass_fields__
        settings = akv.Settings(**{name: options.pop(name) for name in names})
        kv, self._exits = self._kv or Kv(**shape), AsyncExitStack()
        runtime = akv.Runtime(kv.cache, SCOPE, settings=settings, **options_for(path) | options)
        self._worker = Worker(kv, await self._exits.enter_async_context(runtime))
        return runtime.endpoint, int(os.readlink("self", dir_fd=self._proc))

    async def freeze_at_next_write(self, after=0):
        """Stop the whole process between deciding to submit and submitting.

        It first submits `after` writes as usual.
        """
        self._gate.writes = Freezer(after)

    async def gate(self, action, **arguments):
        getattr(self._gate, action)(**arguments)

    async def at_gate(self):
        await self._gate.reached.wait()

    async def deafen(self):
        self._gate.deafen()

    async def tire_tcp(self):
        """Have the connections of this network namespace end after a second with no answer."""
        assert os.readlink("/proc/self/ns/net") != os.readlink(f"/proc/{os.getppid()}/ns/net")
        Path("/proc/sys/net/ipv4/tcp_retries2").write_text("1")  # noqa: ASYNC240

    async def send(self, ticket, **options):
        self._transfer = self._worker.send(ticket, aux=os.getpid(), **options)

    async def connect(self, source):
        await self._worker.runtime.connect(source)

    async def receive(self, ticket, pages=None, **options):
        await self.connect(ticket.source)
        self._transfer = self._worker.receive(ticket, pages, **options)
        await self.connect(ticket.source)

    async def publish(self, prompt):
        pages = range(-(-len(prompt) // self._worker.kv.page_tokens))
        self._worker.kv.fill(pages, len(prompt))
        return (await self._worker.runtime.publish(prompt, pages)).tokens

    async def fetch(self, prompt, source):
        self._transfer = self._worker.runtime.fetch(prompt, range(256), source=source)

    async def cancel(self):
        self._transfer.cancel()

    async def received(self):
        await self._transfer
        return self._worker.holds(self._transfer.ticket)

    async def outcome(self):
        """Wait for the release, and return the error if there is one."""
        await self._transfer.released()
        (outcome,) = await asyncio.gather(self._transfer, return_exceptions=True)
        return outcome if isinstance(outcome, Exception) else None

    async def released(self):
        """Return once its pages are back, and no slot is held either."""
        await self._transfer.released()
        await until(lambda: not self._worker.runtime.held())

    async def facts(self):
        worker, gate = self._worker, self._gate
        return SimpleNamespace(
            pid=os.getpid(),
            address=worker.kv.storage[0].data_ptr(),
            written=worker.kv.written(),
            paths=worker.paths,
            writes=[(write.path, write.size) for write in gate.writes],
            grants=len(gate.allowed),
            revoked=gate.revoked,
        )

    async def stop(self):
        await self._exits.aclose()


def become_first(pipes):
    """Go on as the first process of a new PID namespace, or return False if that is not allowed."""
    if ctypes.CDLL(None).unshare(_NEW_USER_AND_PID_NAMESPACES):
        return False
    _go_on_in_a_child(pipes)
    return os.getpid() == 1


def _go_on_in_a_child(pipes):
    if child := os.fork():
        for pipe in pipes:  # or the child's end would go unnoticed
            pipe.close()
        os.waitpid(child, 0)
        os._exit(0)


def serve(pipe, kind):
    async def answer():
        served = kind()
        with suppress(EOFError):
            while True:
                method, arguments = await _next(pipe)
                pipe.send(await getattr(served, method)(**arguments))

    asyncio.run(answer())


def _main(pipe, kind, own_namespace, network):
    if network is not None:
        enter(network)
    if own_namespace:
        if not become_first([pipe]):
            pipe.recv()
            pipe.send(None)
            return
        _go_on_in_a_child([pipe])  # the namespace's first process could not stop itself
    serve(pipe, kind)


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
        self.tell(method, **arguments)
        return await self.answer()

    def tell(self, method, **arguments):
        """Make a call that the child may freeze in. Its `answer` must come before the next's."""
        self._pipe.send((method, arguments))

    async def answer(self):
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

    async def stall_a_write(self, decode, key="stalled", pages=None, tokens=100, **options):
        """Return a receive whose writer has frozen with the grant in its hand."""
        ticket = self.ticket(key, tokens)
        await self.call("freeze_at_next_write")
        await self.call("send", ticket=ticket)
        receive = decode.receive(ticket, pages, **options)
        await until(lambda: self.frozen)
        return receive


@asynccontextmanager
async def child_serving(kind, own_namespace=False, network=None, *, fresh=False):
    """Run a `kind()` in a new process. Unless it has been killed, its last call is `stop`.

    A `fresh` one is a new interpreter, which has not loaded UCX as the fork server may have.
    """
    context = multiprocessing.get_context("spawn") if fresh else forks()
    ours, theirs = context.Pipe()
    process = context.Process(target=_main, args=(theirs, kind, own_namespace, network))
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
async def remote(path, shape=SHAPE, own_namespace=False, network=None, **options):
    """`own_namespace` gives it a PID namespace, and `network` is a network namespace to join."""
    async with child_serving(Remote, own_namespace, network) as child:
        if (started := await child.call("start", shape=shape, path=path, **options)) is None:
            pytest.skip("this machine does not allow a PID namespace")
        child.endpoint, child.pid = started
        yield child
