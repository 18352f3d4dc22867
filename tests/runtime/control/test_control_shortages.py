"""The control plane with no free descriptor, thread, port or memory for a while."""

import asyncio
import os
import resource
import socket
import threading
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from unittest import mock

import anyio
import pytest
import zmq

import akv
from akv.runtime.control import connection as dealer
from akv.runtime.control import keyring, keys
from akv.runtime.control.dialler import Handlers
from akv.runtime.control.packet_socket import PacketSocket
from akv.runtime.control.sockets import ControlSockets
from akv.runtime.peers import data_sockets
from akv.ticket import Endpoint
from akv.trust import TrustedPeers
from tests.support.alone import hand_over, run_alone, workers
from tests.support.forks import preload
from tests.support.workers import fails, until

preload(__name__)

ANYWHERE = Endpoint("127.0.0.1", 0)


@contextmanager
def limit(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextmanager
def free_descriptors(count):
    with limit(resource.RLIMIT_NOFILE, 256), ExitStack() as stack:
        taken = []
        with suppress(OSError):
            while True:
                taken.append(os.eventfd(0))
        for descriptor in taken[:count]:
            os.close(descriptor)
        for descriptor in taken[count:]:
            stack.callback(os.close, descriptor)
        yield


def free_memory(size):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    return limit(resource.RLIMIT_AS, used + size)


def no_threads():
    return mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("no thread"))


class End:
    """A channel, and what it has heard. A caller's packet is sent back."""

    def __init__(self, key):
        self.channel = ControlSockets(
            akv.Settings(), key and keys.Keys(key, TrustedPeers(["*"])), None
        )
        self.heard, self.refusals = [], []

    def hear(self, origin, data):
        if isinstance(origin, bytes):
            self.channel.send(origin, data)
        else:
            self.heard.append(data)

    async def echo(self, address):
        """Repeat a packet until it comes back, as the protocol does."""
        data = os.urandom(8)
        while data not in self.heard:
            self.channel.send(address, data)
            await asyncio.sleep(0.005)


@asynccontextmanager
async def serving(key=None):
    end = End(key)
    try:
        end.address = (await end.channel.bind(ANYWHERE)).address
        async with anyio.create_task_group() as tasks:
            refused, warn = lambda *why: end.refusals.append(why), lambda *_: None
            end.channel.serve(tasks, Handlers(end.hear, lambda: None, refused, warn))
            yield end
            tasks.cancel_scope.cancel()
    finally:
        await end.channel.close()
    assert not end.refusals


def hurry():
    dealer._PAUSE = dealer._LOOK_UP_EVERY = keyring._READ_EVERY = 0.01


def descriptors():
    return len(os.listdir("/proc/self/fd"))


async def start_with_each_number_of_descriptors(key):
    started = []
    async with serving(key):
        before = None
    for free in range(18):
        before, end = before or descriptors(), End(key)
        with free_descriptors(free):
            with suppress(akv.AddressError, akv.TransportError):
                await end.channel.bind(ANYWHERE)
                started.append(free)
            await end.channel.close()
        assert descriptors() == before
    assert 0 < started[0] < started[-1] == 17


def test_a_start_that_is_short_of_descriptors_fails_and_leaves_nothing(key):
    run_alone(start_with_each_number_of_descriptors, key("fleet")[0])


async def start_with_room_for_each_number_of_threads():
    """A thread needs address space for its stack, so this limit stops libzmq's threads too."""
    await anyio.to_thread.run_sync(int)
    stack, started = resource.getrlimit(resource.RLIMIT_STACK)[0], []
    for room in range(24):
        end = End(None)
        with free_memory((4 << 20) + room * max(stack, 2 << 20)):
            with suppress(akv.TransportError):
                await end.channel.bind(ANYWHERE)
                started.append(room)
            await end.channel.close()
        if started:
            break
    assert started[0] > 0


def test_a_start_that_is_short_of_threads_fails_and_the_process_lives():
    run_alone(start_with_room_for_each_number_of_threads)


async def dial_with_each_number_of_descriptors(key):
    hurry()
    async with serving(key) as source, serving(key) as known, serving(key) as end:
        await end.echo(known.address)
        address, outcomes = source.address.replace("127.0.0.1", "localhost"), set()
        for free in range(8):
            before = descriptors()
            with free_descriptors(free):
                try:
                    with anyio.move_on_after(0.05) as waiting:
                        await end.echo(address)
                    outcomes.add("waited" if waiting.cancelled_caught else "served")
                except OSError:
                    outcomes.add("failed")
                await end.echo(known.address)
            await end.echo(address)
            end.channel.hang_up(address)
            await until(lambda before=before: descriptors() <= before)
    assert outcomes >= {"failed", "waited"}


def test_a_dial_that_is_short_of_descriptors_disturbs_nobody_and_works_afterwards(key):
    run_alone(dial_with_each_number_of_descriptors, key("fleet")[0])


async def change_keys_with_each_number_of_descriptors(key):
    hurry()
    async with serving(key) as source, serving(key) as end:
        for free in range(4):
            await end.echo(source.address)
            keys.rewrite(key, [new := keys.Key.new()])
            with free_descriptors(free):
                await asyncio.sleep(0.05)
            await until(lambda new=new: source.channel._listener._key == new)
        with mock.patch("os.dup", side_effect=OSError) as dup:  # the last is taken after a reading
            keys.rewrite(key, [keys.Key.new()])
            await until(lambda: dup.call_count > 2)
        await until(lambda: source.channel._listener._key != new)
        await end.echo(source.address)


def test_a_change_of_key_that_is_short_of_descriptors_is_made_afterwards(key):
    run_alone(change_keys_with_each_number_of_descriptors, key("fleet")[0])


async def serve_with_no_threads(key):
    hurry()
    async with serving(key) as source:
        by_name = source.address.replace("127.0.0.1", "localhost")
        with ExitStack() as stack:
            async with serving(key) as end:
                with no_threads():
                    await end.echo(source.address)
                    with anyio.move_on_after(0.05):
                        await end.echo(by_name)
                    with pytest.raises(OSError, match="no thread"):
                        await data_sockets.listen_on("localhost", 0)
                await end.echo(by_name)
                failure = RuntimeError("no thread")
                stack.enter_context(mock.patch("anyio.to_thread.run_sync", side_effect=failure))
        assert end.channel._context.closed


def test_with_no_free_thread_only_names_wait_and_a_channel_still_closes(key):
    run_alone(serve_with_no_threads, key("fleet")[0])


async def connect_with_no_free_port():
    async with workers() as start:
        prefill, decode = await start(), await start()
        Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("20000 20007")  # noqa: ASYNC240
        with ExitStack() as stack:
            for port in range(20000, 20008):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            contact = decode.runtime.connect(prefill.runtime.endpoint, timeout=0.1)
            await fails(akv.TransferTimeoutError, contact)
        await hand_over(prefill, decode)


def test_with_no_free_port_only_a_first_contact_fails():
    run_alone(connect_with_no_free_port, hosts="")


async def pass_packets_with_no_memory():
    large, packets = bytes(256 << 20), []
    with zmq.Context() as context:
        router, peer = PacketSocket(context, zmq.ROUTER), context.socket(zmq.DEALER)
        router.socket.bind("inproc://memory")
        peer.routing_id = b"peer"
        peer.connect("inproc://memory")
        peer.send_multipart([large, b"its second frame"], copy=False)
        peer.send(b"small")
        with free_memory(16 << 20):
            reading = asyncio.create_task(router.read(lambda frames, _: packets.append(frames)))
            await until(lambda: packets or reading.done())
            router.send(large, b"peer")
            router.send(b"small", b"peer")
        assert packets == [[b"peer", b"small"]]
        assert [peer.recv_multipart(), peer.recv_multipart()] == [[b""], [b"small"]]
        reading.cancel()
        router.close(), peer.close()


def test_a_packet_for_which_there_is_no_memory_is_lost_alone():
    run_alone(pass_packets_with_no_memory)
