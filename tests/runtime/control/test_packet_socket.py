"""The control plane's sockets, whose descriptors signal only changes."""

import asyncio
import time

import anyio
import pytest
import uvloop
import zmq

import akv
from akv.runtime.control.dialler import Handlers
from akv.runtime.control.packet_socket import PacketSocket
from akv.runtime.control.sockets import ControlSockets
from akv.ticket import Endpoint
from tests.support.workers import until


@pytest.fixture
def context():
    with zmq.Context() as context:
        context.setsockopt(zmq.LINGER, 0)
        yield context
        context.destroy()


def connected(context):
    port, peer = PacketSocket(context, zmq.PAIR), context.socket(zmq.PAIR)
    port.socket.bind("inproc://pair")
    peer.connect("inproc://pair")
    return port, peer


def collecting(packets):
    return Handlers(lambda *packet: packets.append(packet), lambda: None, None, None)


async def test_a_packet_whose_signal_a_send_swallowed_is_still_read(context):
    port, peer = connected(context)
    packets = asyncio.Queue()
    reading = asyncio.create_task(port.read(lambda frames, _: packets.put_nowait(frames)))
    await anyio.wait_all_tasks_blocked()
    peer.send(b"question")
    time.sleep(0.01)  # noqa: ASYNC251 (ZeroMQ's send looks at its mailbox only so often)
    port.send(b"crossing")
    assert await asyncio.wait_for(packets.get(), 5) == [b"question"]
    reading.cancel()


@pytest.mark.parametrize(("turn", "at_once"), [(0, 1), (60, 100)])
async def test_a_turn_reads_until_its_time_is_up(context, monkeypatch, turn, at_once):
    monkeypatch.setattr("akv.runtime.control.packet_socket._TURN", turn)
    port, peer = connected(context)
    for _ in range(100):
        peer.send(b"")
    packets, seen = [], set()
    reading = asyncio.create_task(port.read(lambda frames, _: packets.append(frames)))
    with anyio.fail_after(5):
        while len(packets) < 100:
            seen.add(len(packets))
            await asyncio.sleep(0)
    assert seen == set(range(0, 100, at_once))
    reading.cancel()


async def test_an_error_in_delivery_reaches_the_reader(context):
    port, peer = connected(context)
    peer.send(b"")
    with pytest.raises(ZeroDivisionError):
        await asyncio.wait_for(port.read(lambda *_: 1 / 0), 5)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_catching_up_delivers_what_came_during_a_stall(monkeypatch, run):
    monkeypatch.setattr("akv.runtime.control.packet_socket._TURN", 0)
    monkeypatch.setattr("akv.runtime.control.sockets._CATCH_UP", 60)

    async def stall():
        channel, packets = ControlSockets(akv.Settings(), None, None), []
        await channel.bind(Endpoint("127.0.0.1", 0))
        channel._port.socket.bind("inproc://stall")  # so that a packet has arrived once it is sent
        peer = channel._context.socket(zmq.DEALER, socket_class=zmq.Socket)
        peer.connect("inproc://stall")
        async with anyio.create_task_group() as tasks:
            channel.serve(tasks, collecting(packets))
            peer.send(b"first")
            with anyio.fail_after(5):
                while not packets:  # noqa: ASYNC110
                    await asyncio.sleep(0.001)
            for _ in range(20):
                peer.send(b"more")
            time.sleep(0.01)  # noqa: ASYNC251 (the stall)
            await channel.catch_up()
            delivered = len(packets)
            tasks.cancel_scope.cancel()
        peer.close()
        await channel.close()
        return delivered

    assert run(stall()) == 21


async def test_catching_up_does_not_wait_for_steady_traffic_to_end(context, monkeypatch):
    monkeypatch.setattr("akv.runtime.control.packet_socket._TURN", 60)
    monkeypatch.setattr("akv.runtime.control.sockets._CATCH_UP", 60)
    channel, packets = ControlSockets(akv.Settings(), None, None), []
    peer = context.socket(zmq.DEALER)
    peer.connect((await channel.bind(Endpoint("127.0.0.1", 0))).address)

    async def send_each_turn():
        while True:
            peer.send(b"")
            time.sleep(0.005)  # noqa: ASYNC251 (a busy loop)
            await asyncio.sleep(0)

    async with anyio.create_task_group() as tasks:
        channel.serve(tasks, collecting(packets))
        tasks.start_soon(send_each_turn)
        await until(lambda: packets)
        packets.clear()
        await channel.catch_up()
        tasks.cancel_scope.cancel()
    await channel.close()
    assert len(packets) < 20
