"""The control plane's sockets: one ROUTER that listens, and a DEALER for each dialled address."""

import math
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import anyio
import anyio.lowlevel
import zmq
import zmq.asyncio
from anyio.abc import TaskGroup

from akv.errors import AddressError
from akv.protocol import console
from akv.protocol.actions import Origin
from akv.protocol.wire import MAX_PACKET_BYTES
from akv.runtime import handshakes
from akv.runtime.dealer import Dealer
from akv.runtime.keys import Keys
from akv.runtime.port import Port
from akv.settings import Settings
from akv.ticket import Endpoint

_LINGER_MS = 200  # lets a last acknowledgement out
_CONNECT_MS = 3000  # then try afresh: the kernel's own retries grow to minutes apart
_LONGEST_MS = 2**31 - 1
_CATCH_UP = 0.25  # seconds at most, or a flood of packets would put deadlines off for ever
_NO_OPERATOR = "this needs an operator's key: one whose public half is in the runtime's operators="

Console = Callable[[bytes, str | None], bytes]
"""Answers an operator's request. With a refusal, it answers only that."""


@dataclass
class Handlers:
    packet: Callable[[Origin, bytes], None]
    paused: Callable[[], None]  # after the packets of one turn
    refused: Callable[[str, str], None]  # by an address that we dialled, and why
    warn: Callable[[str, str], None]  # of a caller that we refuse, or a source that hangs up


class Channel:
    """Sends without waiting, and drops what does not fit: the protocol repeats what matters."""

    def __init__(self, settings: Settings, keys: Keys | None, console: Console) -> None:
        self._keys, self._console = keys, console
        self._context = context = zmq.asyncio.Context()
        context.set(
            zmq.MAX_SOCKETS, min(6 * settings.max_peers + 64, context.get(zmq.SOCKET_LIMIT))
        )
        context.setsockopt(zmq.LINGER, _LINGER_MS)
        context.setsockopt(zmq.MAXMSGSIZE, MAX_PACKET_BYTES)
        context.setsockopt(zmq.CONNECT_TIMEOUT, _CONNECT_MS)
        context.setsockopt(zmq.TCP_MAXRT, int(min(1000 * settings.peer_timeout, _LONGEST_MS)))
        self._port = Port(context, zmq.ROUTER)
        self._port.identifies = keys is not None and bool(keys.operators)
        self._router = self._port.socket
        self._router.router_handover = 1  # a peer that reconnects keeps its routing id
        self._doorman = keys and handshakes.guard(self._router, keys)
        self._dealers: dict[str, Dealer] = {}
        self._names: dict[str, bytes] = {}  # a session is bound to its routing id
        self._behind_at = -math.inf  # when a socket last had more than one turn could read

    async def bind(self, listen: Endpoint) -> Endpoint:
        """Listen, and return the numeric host and the port that were bound."""
        family = socket.AF_INET6 if listen.host.startswith("[") else socket.AF_INET
        try:
            found = await anyio.getaddrinfo(listen.host.strip("[]"), None, family=family)
            host = found[0][4][0]
            self._router.ipv6 = family == socket.AF_INET6
            host = f"[{host}]" if family == socket.AF_INET6 else host
            self._router.bind(Endpoint(host, listen.port).address)
        except (OSError, UnicodeError, zmq.ZMQError) as error:
            raise AddressError(f"cannot listen on {listen.address}: {error}") from None
        return Endpoint.parse(self._router.getsockopt_string(zmq.LAST_ENDPOINT))

    def serve(self, tasks: TaskGroup, handlers: Handlers) -> None:
        self._tasks, self._handlers = tasks, handlers
        tasks.start_soon(self._port.read, self._from_caller, self._paused)
        if self._keys and self._doorman:
            tasks.start_soon(handshakes.admit, self._doorman, self._keys, handlers.warn)

    def send(self, to: Origin, data: bytes) -> None:
        """Raise `OSError` if `to` needs a socket and none can be opened."""
        if isinstance(to, bytes):
            self._port.send(data, to)
        else:
            (self._dealers.get(to) or self._dial(to)).send(data)

    def reaches(self, to: Origin) -> bool:
        """Whether `send` would need no new socket."""
        return isinstance(to, bytes) or to in self._dealers

    def hang_up(self, address: str) -> None:
        self._names.pop(address, None)
        if dealer := self._dealers.pop(address, None):
            dealer.close()

    @property
    def behind(self) -> bool:
        """Whether a socket has lately had more packets than one turn could read."""
        return time.monotonic() < self._behind_at + _CATCH_UP

    async def catch_up(self) -> None:
        """Let readers deliver what has arrived, so that a stalled loop is not taken for silence."""
        before, end = None, anyio.current_time() + _CATCH_UP
        while before != self._behind_at and anyio.current_time() < end:
            before = self._behind_at
            for _ in range(2):  # the loop polls between two turns, and then calls the readers
                await anyio.lowlevel.checkpoint()

    async def close(self) -> None:
        for dealer in self._dealers.values():
            dealer.close()
        self._port.close()
        if self._doorman:
            self._doorman.close()
        await anyio.to_thread.run_sync(self._context.term)

    def _dial(self, address: str) -> Dealer:
        name = self._names.setdefault(address, secrets.token_hex(8).encode())
        self._dealers[address] = dealer = Dealer(self._context, address, name, self._keys)
        self._tasks.start_soon(self._attend, dealer, address)
        return dealer

    async def _attend(self, dealer: Dealer, address: str) -> None:
        with dealer.tasks:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(dealer.follow)
                deliver = partial(self._from_source, address)
                tasks.start_soon(dealer.port.read, deliver, self._paused)
                cause = await dealer.refusal(partial(self._handlers.warn, address))
                self._dealers.pop(address).close()  # ZeroMQ would not dial again by itself
                self._handlers.refused(address, cause)

    def _paused(self, behind: bool) -> None:
        if behind:
            self._behind_at = time.monotonic()
        self._handlers.paused()

    def _from_source(self, address: str, frames: list[bytes], user: str) -> None:
        self._handlers.packet(address, frames[0] if len(frames) == 1 else b"")

    def _from_caller(self, frames: list[bytes], roles: str) -> None:
        """With no keys, whoever can connect is both a peer and an operator."""
        if not self._port.identifies:
            roles = handshakes.PEER + handshakes.OPERATOR * (self._keys is None)
        origin, data = frames[0], frames[1] if len(frames) == 2 else b""
        if data.startswith(console.HEADER):
            refusal = None if handshakes.OPERATOR in roles else _NO_OPERATOR
            self._port.send(self._console(data, refusal), origin)
        elif handshakes.PEER in roles:
            self._handlers.packet(origin, data)
