"""Opening a connection's socket: both secrets are needed, and each is good once."""

import asyncio
import errno
import socket
import threading

import anyio
import msgspec
import pytest

from akv.conformance.leaks import held
from akv.runtime.peers import data_sockets
from akv.runtime.peers.data_sockets import MAGIC, DataListener, Invitation, dial
from tests.support.workers import fails, until


class Door:
    """A listener, the sockets that it has handed over, and those of callers."""

    def __init__(self, listener, host):
        self.listener, self.host, self.taken, self.callers = listener, host, [], []

    def invite(self):
        encoded, self.withdraw = self.listener.invite(self.taken.append)
        return msgspec.msgpack.decode(encoded, type=Invitation)

    async def dial(self, invitation):
        self.callers.append(await dial(self.host, msgspec.msgpack.encode(invitation)))

    def call(self, data=b""):
        if isinstance(place := self.listener.place, str):
            (caller := socket.socket(socket.AF_UNIX)).connect(f"\0{place}")
        else:
            caller = socket.create_connection((self.host, place))
        self.callers.append(caller)
        caller.sendall(data)
        caller.setblocking(False)
        return caller

    async def check_it_works(self):
        before = len(self.taken)
        await self.dial(self.invite())
        [taken] = self.taken[before:]
        self.callers[-1].send(b"hello")
        assert await heard(taken) == b"hello"


@pytest.fixture
async def make():
    doors = []

    async def make(host):
        listener = await DataListener.on_network(host, 0) if host else DataListener.on_host()
        doors.append(Door(listener, host))
        return doors[-1]

    yield make
    for door in doors:
        door.listener.close()
        for each in door.taken + door.callers:
            each.close()


@pytest.fixture(params=["127.0.0.1", ""], ids=["tcp", "unix"])
async def door(make, request):
    return await make(request.param)


async def heard(caller):
    """Return what comes next, or nothing if the socket has been dropped."""
    try:
        return await asyncio.get_running_loop().sock_recv(caller, 100)
    except ConnectionResetError:
        return b""


async def test_an_invitation_is_good_once(door):
    await door.dial(invitation := door.invite())
    await fails(ConnectionError, door.dial(invitation), "withdrawn or used")
    door.taken[0].close()
    await fails(ConnectionError, door.dial(invitation), "withdrawn or used")
    assert len(door.taken) == 1


async def test_an_invitation_can_be_withdrawn(door):
    invitation = door.invite()
    door.withdraw()
    await fails(ConnectionError, door.dial(invitation), "withdrawn or used")
    assert not door.taken


async def test_a_caller_without_the_first_secret_is_not_shown_the_second(door):
    invitation = door.invite()
    for wrong in bytes(16), invitation.answer:
        assert await heard(door.call(MAGIC + wrong)) == b""
    assert not door.taken
    await door.dial(invitation)


async def test_a_listener_without_the_second_secret_is_refused(door):
    invitation = msgspec.structs.replace(door.invite(), answer=door.invite().answer)
    await fails(ConnectionError, door.dial(invitation), "a stranger answered")
    assert await heard(door.taken[0]) == b""


async def test_garbage_costs_only_its_own_connection(door):
    invitation = door.invite()
    for garbage in b"GET / HTTP/1.1\r\n" * 9, b"akv-tcp0" + invitation.hello:
        assert await heard(door.call(garbage)) == b""
    (short := door.call(MAGIC + invitation.hello[:-1])).shutdown(socket.SHUT_WR)
    assert await heard(short) == b""
    await door.dial(invitation)
    assert len(door.taken) == 1


async def test_a_secret_may_arrive_in_pieces_and_what_follows_it_is_kept(door):
    invitation = door.invite()
    caller = door.call(MAGIC + invitation.hello[:3])
    await asyncio.sleep(0.05)
    caller.send(invitation.hello[3:] + b"more")
    assert await heard(caller) == invitation.answer
    assert await heard(door.taken[0]) == b"more"


@pytest.mark.parametrize("place", [None, 0, 1 << 16, "akv-", "other", f"akv-{'0' * 32}\n"])
async def test_an_invitation_to_anything_but_a_port_or_a_socket_of_akv_is_refused(
    place, monkeypatch
):
    monkeypatch.setattr(data_sockets, "_greet", lambda *_: pytest.fail("it was dialled"))
    encoded = msgspec.msgpack.encode([place, bytes(16), bytes(16)])
    await fails(ValueError, dial("127.0.0.1", encoded), "malformed")


@pytest.mark.parametrize("secret", ["hello", "answer"])
async def test_an_invitation_with_an_empty_secret_is_refused(door, secret):
    invitation = msgspec.structs.replace(door.invite(), **{secret: b""})
    await fails(ValueError, door.dial(invitation), "malformed")


async def test_silent_connections_are_dropped_in_time(door, monkeypatch):
    monkeypatch.setattr(data_sockets, "HELLO_TIMEOUT", 0.05)
    assert await heard(door.call()) == b""


async def test_silent_connections_are_bounded_and_lock_nobody_out(door, monkeypatch):
    monkeypatch.setattr(data_sockets, "MAX_STRANGERS", 4)
    monkeypatch.setattr(data_sockets, "HELLO_TIMEOUT", 1000)
    for caller in [door.call() for _ in range(7)][:3]:
        assert await heard(caller) == b""
    await door.check_it_works()


async def test_the_listener_outlasts_a_lack_of_descriptors_without_spinning(door, monkeypatch):
    loop, accept, tries = asyncio.get_running_loop(), socket.socket.accept, []

    def fail_at_first(sock):
        tries.append(loop.time())
        if len(tries) < 3:
            raise OSError(errno.EMFILE, "Too many open files")
        return accept(sock)

    monkeypatch.setattr(socket.socket, "accept", fail_at_first)
    await door.check_it_works()
    assert tries[2] - tries[0] > 0.1


@pytest.mark.parametrize("ending", ["anyio", "asyncio"])
async def test_a_dial_that_gets_no_answer_leaves_nothing(ending):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        encoded = msgspec.msgpack.encode([mute.getsockname()[1], bytes(16), bytes(16)])
        before = held()
        if ending == "anyio":
            with anyio.move_on_after(0.05):
                await dial("127.0.0.1", encoded)
        else:
            await fails(TimeoutError, asyncio.wait_for(dial("127.0.0.1", encoded), 0.05))
        assert held() <= before


async def test_closing_drops_the_callers_that_have_shown_nothing():
    before = held()
    door = Door(DataListener.on_host(), "")
    with door.call() as caller:
        await until(lambda: len(held() - before) == 3)  # the listener, and both ends
        door.listener.close()
        assert await heard(caller) == b""
    assert held() <= before


async def test_a_slow_name_server_does_not_block_the_loop(make, monkeypatch):
    door, look_up, answer = await make("127.0.0.1"), socket.getaddrinfo, threading.Event()

    def slow(host, port, **how):
        if how["flags"] & socket.AI_NUMERICHOST:
            raise socket.gaierror
        assert answer.wait(30)
        return look_up("127.0.0.1", port, **how)

    monkeypatch.setattr(socket, "getaddrinfo", slow)
    door.host = "localhost"
    asyncio.get_running_loop().call_later(0.05, answer.set)
    await door.check_it_works()


@pytest.mark.parametrize("host", ["localhost", "::1"])
async def test_a_host_may_be_a_name_or_ipv6(make, host):
    if host == "::1":
        try:
            socket.create_server((host, 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("there is no IPv6 loopback")
    await (await make(host)).check_it_works()
