"""UCX with real limits on descriptors, threads and ports."""

import itertools
import socket
import threading
from contextlib import ExitStack, suppress
from unittest import mock

import pytest

import akv
import akv_nixl
from akv.backends import TransportSpec
from akv.protocol.receiver import sessions
from akv_nixl import listeners, outlet, ucx
from akv_nixl.inlet import NixlInlet
from tests.support.forks import preload, run_forked
from tests.support.ports import free_ports
from tests.support.shortage import listening, only_descriptors, outcome_of, rotate, short_worker
from tests.support.workers import fails, stall, until

preload(__name__)
pytestmark = pytest.mark.host_only

_keys = map(str, itertools.count())


@pytest.fixture(autouse=True)
def quick_tries(monkeypatch):
    monkeypatch.setattr(sessions, "_PAUSE", 0.01)


async def move(worker, child, *, child_sends):
    """Return the receive's error, once both sides have released their pages."""
    ticket = (child if child_sends else worker).ticket(next(_keys))
    await child.call("begin", ticket=ticket, sends=child_sends)
    if child_sends:
        error = await outcome_of(worker.receive(ticket))
        assert error or worker.holds(ticket)
        if error:
            await child.call("cancel")
        await child.call("released")
        return error
    send = worker.send(ticket)
    if error := await child.call("outcome"):
        send.cancel()
    await send.released()
    assert error or await child.call("received")
    return error


@pytest.mark.parametrize("child_sends", [False, True], ids=["receiver", "sender"])
async def test_an_agent_whose_listener_has_closed_is_replaced(start, child_sends):
    worker = await start(path="tcp")
    async with short_worker("tcp") as child:
        assert not await move(worker, child, child_sends=child_sends)
        await child.call("fail_an_accept")
        rotate(worker.runtime)  # so that it has to connect again
        assert not await move(worker, child, child_sends=child_sends)


@pytest.mark.parametrize("child_sends", [False, True], ids=["receiver", "sender"])
async def test_an_agent_rotates_out_and_closes_with_no_descriptor(start, child_sends):
    worker = await start(path="tcp")
    async with short_worker("tcp") as child:
        assert not await move(worker, child, child_sends=child_sends)
        await child.call("run_short", free=0)
        await child.call("rotate")
        await child.call("revoked")
        await child.call("recover")
        assert not await move(worker, child, child_sends=child_sends)
        await child.call("run_short", free=0)
        assert await child.call("stop")


async def test_a_first_contact_with_no_thread_fails_alone_and_closing_needs_none(start):
    worker = await start(path="tcp")
    async with short_worker("tcp") as child:
        await child.call("run_out_of_threads")
        error = await move(worker, child, child_sends=True)
        assert isinstance(error, akv.TransportError)
        assert "thread" in str(error)
        await child.call("recover")
        assert not await move(worker, child, child_sends=True)
        await child.call("run_out_of_threads")
        assert await child.call("stop")


async def test_a_probe_that_gets_no_answer_is_made_again(pair, gate, monkeypatch):
    prefill, decode = await pair("tcp")
    await decode.runtime.connect(prefill.runtime.endpoint)
    with monkeypatch.context() as patch:
        patch.setattr(outlet, "_PROBE_TIMEOUT", 0.01)
        connect = outlet.NixlOutlet.connect
        patch.setattr(outlet.NixlOutlet, "connect", counted := mock.create_autospec(connect))
        counted.side_effect = connect
        gate.deafen()
        rotate(decode.runtime)
        await until(lambda: counted.call_count > 2)
    gate.open()
    prefill.send(ticket := prefill.ticket())
    await decode.receive(ticket)
    assert decode.holds(ticket)


def transport():
    return akv_nixl.create(TransportSpec("name", "cpu", 0, "127.0.0.1", True, {}))


def lose_descriptors_as_ucx_starts():
    """Another thread takes them after akv's last check, and may give them back before its next."""
    paths, _, _, reserve = transport()
    create = ucx.UcxBackend.create
    with reserve():
        for free in range(7):

            def short_create(backend, *arguments, free=free):
                with ExitStack() as stack, mock.patch.object(ucx, "require_free_port") as check:
                    check.side_effect = lambda *_: stack.enter_context(only_descriptors(free))
                    create(backend, *arguments)

            with mock.patch.object(ucx.UcxBackend, "create", short_create), suppress(RuntimeError):
                inlet = paths[0].open_inlet([])
                assert listening() or inlet.outdated()
                inlet.close()
        for _ in range(3):  # as many as a first contact has
            with suppress(RuntimeError):
                inlet = paths[0].open_inlet([])
                print("opened", inlet.outdated(), flush=True)
                inlet.close()
                break


def test_the_process_survives_a_shortage_inside_the_start_of_an_agent():
    result = run_forked(lose_descriptors_as_ucx_starts)
    assert (result.returncode, result.stdout) == (0, "opened False\n"), result.stderr


@pytest.mark.usefixtures("no_collections")
def test_the_next_agent_gets_other_descriptors_after_a_failure(monkeypatch):
    monkeypatch.setattr(listeners.Listeners, "_failures", 0)
    numbers = []

    def refuse():
        with socket.socket() as listener:
            numbers.append(listener.fileno())
        raise RuntimeError("this number has a handler")

    for _ in range(3):
        with pytest.raises(RuntimeError, match="handler"):
            listeners.Listeners().open(refuse)
    assert len(set(numbers)) == 3


async def test_one_free_port_is_enough_to_rotate_again_and_again(start):
    first, second = free_ports(2)
    assert second == first + 1
    options = {"engine_config": f"TLS=tcp,TCP_PORT_RANGE={first}-{second}"}
    with socket.create_server(("127.0.0.1", second)):
        prefill = await start(path="tcp")
        decode = await start(path="tcp", transport_options=options)
        for key in "abc":
            send = prefill.send(ticket := prefill.ticket(key))
            await decode.receive(ticket)
            await send
            rotate(decode.runtime)


async def test_with_no_free_port_a_first_contact_fails_and_says_why(start):
    first, second = free_ports(2)
    options = {"engine_config": f"TLS=tcp,TCP_PORT_RANGE={first}-{second}"}
    prefill, decode = await start(path="tcp"), await start(path="tcp", transport_options=options)
    with socket.create_server(("127.0.0.1", first)), socket.create_server(("127.0.0.1", second)):
        connecting = decode.runtime.connect(prefill.runtime.endpoint)
        await fails(
            akv.TransportError, connecting, "no port is free on 127.0.0.1 in UCX's TCP_PORT"
        )
    await decode.runtime.connect(prefill.runtime.endpoint)


async def test_pages_come_back_while_the_next_agent_cannot_open(start, monkeypatch):
    prefill = await start(path="tcp")
    decode = await start(path="tcp", fence_timeout=0.01, rotation_timeout=0.01)
    _, receive = await stall(prefill, decode)
    opening, go = threading.Event(), threading.Event()

    def stuck(*arguments, inner=NixlInlet.__init__):
        opening.set()
        go.wait()
        inner(*arguments)

    monkeypatch.setattr(NixlInlet, "__init__", stuck)
    try:
        receive.cancel()
        await until(opening.is_set)
        await receive.released()
    finally:
        go.set()
