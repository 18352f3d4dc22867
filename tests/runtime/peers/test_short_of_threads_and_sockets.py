"""Each call that needs a thread, a descriptor or a mapping fails in turn, through a whole life."""

import asyncio
import errno
import itertools
import mmap
import os
import socket
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest
import torch.distributed as dist

import akv
from akv.cache import device, device_memory
from akv.protocol.receiver import sessions
from akv.runtime.peers import data_sockets, processes
from akv.runtime.peers.paths import Paths
from tests.support.caches import SCOPE, Kv
from tests.support.cuda_driver import Driver
from tests.support.forks import preload, run_forked
from tests.support.gate import WITH_WRITER, Gate
from tests.support.remote import SHAPE, remote
from tests.support.shortage import no_more_threads, outcome_of, rotate
from tests.support.workers import Worker, options_for, until

preload(__name__)
pytestmark = pytest.mark.host_only

CALLS = [
    (socket.socket, "__init__"),
    (socket.socket, "accept"),
    (os, "eventfd"),
    (os, "memfd_create"),
    (mmap, "mmap"),
    (threading.Thread, "start"),
]


class Shortage:
    """The scarce calls fail from the one numbered `first` on, `length` times."""

    def __init__(self, patch, calls=CALLS):
        self.begin(0, 0)
        for owner, name in calls:
            patch.setattr(owner, name, self._scarce(name, getattr(owner, name)))

    def begin(self, first, length):
        self.refused, self._numbers = [], itertools.count()
        self._failing = range(first, first + length)

    def _scarce(self, name, inner):
        def call(*arguments, **options):
            if "fileno" in options or next(self._numbers) not in self._failing:
                return inner(*arguments, **options)
            self.refused.append(name)
            if name == "start":
                raise RuntimeError("can't start new thread")
            raise OSError(errno.ENOMEM if name == "mmap" else errno.EMFILE, "short")

        return call


@pytest.fixture
def shortage(monkeypatch):
    """Each call of a worker thread starts a new one, as it would after ten idle seconds."""

    async def run_sync(*arguments, inner=anyio.to_thread.run_sync, **options):
        threading.Thread().start()
        return await inner(*arguments, **options)

    monkeypatch.setattr(anyio.to_thread, "run_sync", run_sync)
    monkeypatch.setattr(sessions, "_PAUSE", 0.005)
    monkeypatch.setattr(data_sockets, "_ACCEPT_PAUSE", 0.005)
    return Shortage(monkeypatch)


def runtime_of(kv, path):
    settings = akv.Settings(drain_timeout=0, slot_bytes=1 << 16)
    return akv.Runtime(kv.cache, SCOPE, settings=settings, **options_for(path))


async def move(prefill, decode, key):
    """Return the receive's error, once both sides have released their pages."""
    ticket, salt = prefill.ticket(key), sum(key.encode())
    send = prefill.send(ticket, salt=salt)
    if error := await outcome_of(decode.receive(ticket, checksum=True)):
        send.cancel()
    await send.released()
    assert error or decode.holds(ticket, salt=salt)
    return error


@asynccontextmanager
async def closing_clean(path):
    """Yield a sender and a receiver."""
    async with AsyncExitStack() as stack:
        workers = [
            Worker(kv, await stack.enter_async_context(runtime_of(kv, path))) for kv in (Kv(), Kv())
        ]
        yield workers
    assert [(each.runtime.closed_clean, each.leased) for each in workers] == [(True, 0)] * 2


async def get_over(shortage, number, workers):
    """Make a request whose call of that number fails, and then another. Return what failed."""
    shortage.begin(number, 1)
    error, refused = await move(*workers, f"short {number}"), shortage.refused
    shortage.begin(0, 0)
    assert isinstance(error, akv.TransportError | None), refused
    assert not await move(*workers, f"next {number}"), refused
    return refused


async def test_a_first_contact_gets_over_any_failed_call(path, shortage, monkeypatch):
    monkeypatch.setattr(Paths, "check", lambda _: None)  # it is most of a start's time
    kinds = set()
    for number in itertools.count():
        async with closing_clean(path) as workers:
            if not (refused := await get_over(shortage, number, workers)):
                break
        kinds.update(refused)
    assert kinds >= {"__init__", "accept", "eventfd", "start"}


@pytest.mark.parametrize("path", ["tcp", "plain"])
@pytest.mark.parametrize("side", [0, 1], ids=["sender", "receiver"])
async def test_a_rotation_gets_over_any_failed_call(path, side, shortage):
    kinds = set()
    async with closing_clean(path) as workers:
        assert not await move(*workers, "first")
        for number in itertools.count():
            asyncio.get_running_loop().call_soon(rotate, workers[side].runtime)
            if not (refused := await get_over(shortage, number, workers)):
                break
            kinds.update(refused)
    assert kinds >= {"eventfd", "start"}


async def test_a_runtime_closes_clean_with_nothing_to_be_had(path, shortage):
    async with closing_clean(path) as workers:
        assert not await move(*workers, "first")
        workers[0].send(workers[0].ticket("unclaimed"))
        shortage.begin(0, 10**9)
    assert shortage.refused


async def test_a_start_that_runs_short_leaves_nothing_behind(shortage):
    kv = Kv()
    async with runtime_of(kv, "tcp"):
        pass
    descriptors = len(os.listdir("/proc/self/fd"))
    for first in itertools.count():
        shortage.begin(first, 10**9)
        try:
            async with runtime_of(kv, "tcp"):
                shortage.begin(0, 0)
            break
        except akv.AkvError:
            assert shortage.refused
        await until(lambda: len(os.listdir("/proc/self/fd")) <= descriptors)
    assert first > 4


async def test_the_device_is_awaited_with_no_thread(shortage):
    event = threading.Event()
    shortage.begin(0, 10**9)
    waiting = asyncio.create_task(
        device.wait_for(device.StreamMark(event, event.is_set, event.wait))
    )
    await until(lambda: len(shortage.refused) > 1 or waiting.done())
    assert not waiting.done()
    event.set()
    await waiting


async def test_device_memory_goes_with_no_thread(shortage, monkeypatch):
    driver = Driver(granules=1)
    monkeypatch.setattr(device_memory, "_driver", lambda: driver)
    memory = device_memory.DeviceMemory(4096, device.HOST)
    assert driver.reserved
    shortage.begin(0, 10**9)
    del memory
    assert not driver.reserved


def agree_with_no_thread():
    async def main():
        async with akv.Runtime(Kv().cache, SCOPE, ranks=akv.Ranks(), transport="tcp") as runtime:
            with no_more_threads():
                print(await runtime.agree([]))

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    asyncio.run(main())


def test_a_rank_keeps_its_turn_with_no_thread():
    result = run_forked(agree_with_no_thread)
    assert (result.returncode, result.stdout) == (0, "[]\n"), result.stderr


async def test_a_peer_that_could_not_be_watched_at_first_is_watched_later(start, monkeypatch):
    monkeypatch.setattr(processes, "_RETRY_AFTER", 0.005)
    decode = await start(Kv(**SHAPE), path="tcp", gate=Gate(with_writer=True), uses=[WITH_WRITER])
    async with remote("tcp", with_writer=True) as prefill:
        short = Shortage(monkeypatch, [(os, "pidfd_open")])
        short.begin(0, 10**9)
        await decode.runtime.connect(prefill.endpoint)
        assert decode.paths == {"nixl"}
        short.begin(0, 0)
        await until(lambda: all(peer.watched for peer in peers_of(decode)))
        rotate(decode.runtime)
        await until(lambda: decode.paths == {WITH_WRITER})
        receive = decode.receive(prefill.ticket("never sent"))
        await prefill.kill()
        assert isinstance(await outcome_of(receive), akv.PeerLostError | akv.SourceRestartedError)


def peers_of(worker):
    return worker.runtime._lifetime.peers.core._peers._peers.values()
