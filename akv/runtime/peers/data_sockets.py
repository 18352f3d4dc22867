"""Opening each connection's socket. Both ends show a one-use secret from their session.

A sender dials the receiver: over TCP or, for shared slots, over an abstract Unix socket.
"""

import asyncio
import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import Annotated, Any

import anyio
import msgspec
from msgspec import Meta

from akv.backends import resolve
from akv.runtime.listen_and_dial import listen_on, race

MAGIC = b"akv-data"
SECRET_BYTES = 16
MAX_STRANGERS = 128
HELLO_TIMEOUT = 10.0
_CONNECT_TIMEOUT = 3.0  # then try afresh: the kernel's own retries grow to minutes apart
_ACCEPT_PAUSE = 0.1
_HELLO_BYTES = len(MAGIC) + SECRET_BYTES
_TCP_OPTIONS = (  # a receiver sends little, so only these tell it that a connection has been lost
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 5),
)

_Secret = Annotated[bytes, Meta(min_length=SECRET_BYTES, max_length=SECRET_BYTES)]
_Place = Annotated[int, Meta(ge=1, le=65535)] | Annotated[str, Meta(pattern=r"^akv-[0-9a-f]{32}\Z")]


class Invitation(msgspec.Struct, frozen=True, array_like=True):
    """Tells a sender how to dial. It names no host, so it cannot send a writer elsewhere."""

    place: _Place  # a port, or the name of a Unix socket
    hello: _Secret  # the sender shows this
    answer: _Secret  # and then the receiver this


class DataListener:
    """Accepts callers, and hands each to the connection that is waiting for its secret."""

    def __init__(self, listening: socket.socket, place: int | str) -> None:
        self.place = place
        self._loop = asyncio.get_running_loop()
        self._awaited: dict[bytes, tuple[bytes, Callable[[socket.socket], None]]] = {}
        self._strangers: dict[socket.socket, asyncio.TimerHandle] = {}  # oldest first
        self._pause: asyncio.TimerHandle | None = None
        self._sock = listening
        self._sock.setblocking(False)
        self._listen()

    @classmethod
    async def on_network(cls, host: str, port: int) -> "DataListener":
        listening = await listen_on(host, port)
        return cls(listening, listening.getsockname()[1])

    @classmethod
    def on_host(cls) -> "DataListener":
        name = f"akv-{secrets.token_hex(16)}"
        address = f"\0{name}"
        return cls(socket.create_server(address, family=socket.AF_UNIX, backlog=4096), name)

    def invite(self, take: Callable[[socket.socket], None]) -> tuple[bytes, Callable[[], object]]:
        """Return an invitation for one caller, and a function that withdraws it."""
        hello, answer = (secrets.token_bytes(SECRET_BYTES) for _ in range(2))
        self._awaited[hello] = answer, take
        invitation = msgspec.msgpack.encode(Invitation(self.place, hello, answer))
        return invitation, lambda: self._awaited.pop(hello, None)

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        for sock in list(self._strangers):
            self._drop(sock)
        self._loop.remove_reader(self._sock.fileno())
        self._sock.close()

    def _listen(self) -> None:
        self._loop.add_reader(self._sock.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock, _ = self._sock.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # short of descriptors or memory, and the socket stays readable
            self._loop.remove_reader(self._sock.fileno())
            self._pause = self._loop.call_later(_ACCEPT_PAUSE, self._listen)
            return
        if len(self._strangers) >= MAX_STRANGERS:
            # Refusing the newest would let silent connections lock every real writer out.
            self._drop(next(iter(self._strangers)))
        sock.setblocking(False)
        self._strangers[sock] = self._loop.call_later(HELLO_TIMEOUT, self._drop, sock)
        self._loop.add_reader(sock.fileno(), self._hear, sock, bytearray())

    def _hear(self, sock: socket.socket, hello: bytearray) -> None:
        try:
            more = sock.recv(_HELLO_BYTES - len(hello))
        except BlockingIOError:
            return
        except OSError:
            more = b""
        hello += more
        if more and len(hello) < _HELLO_BYTES:
            return
        self._forget(sock)
        secret = bytes(hello[len(MAGIC) :]) if hello.startswith(MAGIC) else b""
        try:
            answer, take = self._awaited.pop(secret)
            _configure(sock)
            sock.sendall(answer, socket.MSG_NOSIGNAL)
        except (KeyError, OSError):
            sock.close()
        else:
            take(sock)

    def _forget(self, sock: socket.socket) -> None:
        self._strangers.pop(sock).cancel()
        self._loop.remove_reader(sock.fileno())

    def _drop(self, sock: socket.socket) -> None:
        self._forget(sock)
        sock.close()


async def dial(host: str, encoded: bytes) -> socket.socket:
    """Follow an invitation from the peer on `host`. Raises `OSError` or `ValueError`."""
    try:
        invitation = msgspec.msgpack.decode(encoded, type=Invitation)
    except msgspec.DecodeError as error:
        raise ValueError(f"the invitation from {host} is malformed: {error}") from None
    if isinstance(invitation.place, str):
        try:
            return await _greet(socket.AF_UNIX, f"\0{invitation.place}", invitation)
        except OSError as error:
            raise ConnectionError(f"its Unix socket cannot be reached: {error}") from None
    addresses = await resolve(host, invitation.place)
    failures, greeted = list[str](), list[socket.socket]()  # the secret is good only once

    async def attempt(entry: tuple[int, Any], failed: Callable[[], None]) -> None:
        try:
            greeted.append(await _greet(*entry, invitation))
            tasks.cancel_scope.cancel()
        except OSError as error:
            failures.append(str(error) or f"no answer in {_CONNECT_TIMEOUT:g} s")
            failed()

    try:
        async with anyio.create_task_group() as tasks:
            await race(tasks, attempt, addresses)
        if greeted:
            return greeted.pop()
    finally:
        for unwanted in greeted:
            unwanted.close()
    raise ConnectionError(
        f"cannot connect to {host} port {invitation.place}: {'; '.join(failures)}"
    )


async def _greet(family: int, address: Any, invitation: Invitation) -> socket.socket:
    loop, answer = asyncio.get_running_loop(), b""
    with ExitStack() as on_error:
        sock = on_error.enter_context(socket.socket(family))
        sock.setblocking(False)
        _configure(sock)
        with anyio.fail_after(_CONNECT_TIMEOUT):
            await loop.sock_connect(sock, address)
        await loop.sock_sendall(sock, MAGIC + invitation.hello)
        while more := await loop.sock_recv(sock, SECRET_BYTES - len(answer)):
            if len(answer := answer + more) == SECRET_BYTES:
                break
        if not secrets.compare_digest(answer, invitation.answer):
            raise ConnectionError(
                "the invitation has been withdrawn or used, or a stranger answered"
            )
        on_error.pop_all()
    return sock


def _configure(sock: socket.socket) -> None:
    for option in _TCP_OPTIONS if sock.family != socket.AF_UNIX else ():
        sock.setsockopt(*option)
