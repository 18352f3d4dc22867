"""All the control sockets of a runtime: one that listens, and one for each dialled source."""

import math
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial

import anyio
import anyio.lowlevel
import zmq
from anyio.abc import TaskGroup

from akv.backends import resolve
from akv.errors import AddressError, TransportError
from akv.protocol import operator
from akv.protocol.actions import Origin
from akv.runtime.control.connection import ControlConnection
from akv.runtime.control.context import end_context, start_context
from akv.runtime.control.keyring import Keyring
from akv.runtime.control.keys import Keys
from akv.runtime.control.listener import OPERATOR, PEER, ControlListener
from akv.runtime.listen_and_dial import listen_on
from akv.settings import Settings
from akv.ticket import Endpoint

_OWN_NAME_TIMEOUT = 2.0
_CATCH_UP = 0.25  # seconds at most, or a flood of packets would put deadlines off for ever
_NO_OPERATOR = "this needs an operator's key: one whose public half is in the runtime's operators="
_REFUSED = operator.encode(operator.OperatorReply(refusal=_NO_OPERATOR))

OperatorHandler = Callable[[bytes], bytes]
"""Answers the request of an operator who has been authorised."""


@dataclass
class Handlers:
    packet: Callable[[Origin, bytes], None]
    paused: Callable[[], None]  # called after the packets of one turn of the loop
    refused: Callable[[str, str], None]  # a source has refused us, for this reason
    warn: Callable[[str, str], None]  # we refused a caller, or a source hangs up


class ControlSockets:
    """Sends without waiting, and drops a packet that does not fit. The protocol repeats it."""

    def __init__(self, settings: Settings, keys: Keys | None, on_operator: OperatorHandler) -> None:
        self._settings, self._on_operator = settings, on_operator
        self._keyring = None if keys is None else Keyring(keys)
        self._checked_keys = keys  # the keys that the connections were last checked against
        self._exits = AsyncExitStack()
        self._connections: dict[str, ControlConnection] = {}
        self._names: dict[str, bytes] = {}  # a session is bound to its routing id
        self._behind_at = -math.inf  # when a socket last had more than one turn could read

    async def bind(self, listen: Endpoint, advertise: str | None = None) -> Endpoint:
        """Listen, and return the numeric host and the port that were bound."""
        host = listen.bare_host
        if host == "0.0.0.0" and advertise is not None and await _has_only_ipv6(advertise):
            host = "::"
        try:
            listening = self._exits.enter_context(await listen_on(host, listen.port))
        except (OSError, ValueError) as error:
            raise AddressError(f"cannot listen on {listen.address}: {error}") from None
        try:
            self._context = await anyio.to_thread.run_sync(start_context, self._settings)
            self._exits.push_async_callback(end_context, self._context)
            self._listener = ControlListener(self._context, listening, self._keyring)
        except (OSError, RuntimeError, MemoryError, zmq.ZMQError) as error:
            raise TransportError(f"the control sockets did not start: {error!r}") from None
        self._exits.callback(self._listener.close)
        self._port = self._listener.port
        return self._listener.endpoint

    def serve(self, tasks: TaskGroup, handlers: Handlers) -> None:
        self._tasks, self._handlers = tasks, handlers
        tasks.start_soon(self._port.read, self._from_caller, self._paused)
        self._listener.guard(tasks, handlers.warn)
        if self._keyring is not None:
            tasks.start_soon(self._keyring.follow, self._in_use, self._rekey)

    def send(self, to: Origin, data: bytes) -> None:
        """Raise `OSError` if `to` needs a socket and none can be opened."""
        if isinstance(to, bytes):
            self._port.send(data, to)
        else:
            (self._connections.get(to) or self._dial(to)).send(data)

    def reaches(self, to: Origin) -> bool:
        """Whether `send` would need no new socket."""
        return isinstance(to, bytes) or to in self._connections

    def hang_up(self, address: str) -> None:
        self._names.pop(address, None)
        if connection := self._connections.pop(address, None):
            connection.close()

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
        for connection in self._connections.values():
            connection.close()
        await self._exits.aclose()

    def _dial(self, address: str) -> ControlConnection:
        name = self._names.setdefault(address, secrets.token_hex(8).encode())
        warn = partial(self._handlers.warn, address)
        connection = ControlConnection(
            self._context, Endpoint.parse(address), name, self._keyring, warn
        )
        self._connections[address] = connection
        self._tasks.start_soon(self._attend, connection, address)
        return connection

    async def _attend(self, connection: ControlConnection, address: str) -> None:
        if refusal := await connection.serve(partial(self._from_source, address), self._paused):
            self._connections.pop(address).close()
            self._handlers.refused(address, refusal)

    def _in_use(self) -> bool:
        return bool(self._connections or self._listener.callers)

    async def _rekey(self, keys: Keys) -> None:
        with suppress(OSError):  # it is tried again after the next reading
            self._listener.rekey(keys)
        if keys is not self._checked_keys:
            self._checked_keys = keys
            for connection in list(self._connections.values()):
                connection.rekey(keys)
                await anyio.lowlevel.checkpoint()

    def _paused(self, behind: bool) -> None:
        if behind:
            self._behind_at = time.monotonic()
        self._handlers.paused()

    def _from_source(self, address: str, frames: list[bytes], user: str) -> None:
        if frames != [b""]:  # an empty frame replaces a packet that the source had no memory for
            self._handlers.packet(address, frames[0] if len(frames) == 1 else b"")

    def _from_caller(self, frames: list[bytes], roles: str) -> None:
        """Pass a packet on by its caller's roles. With no keys, every caller has both roles."""
        if not self._port.identifies:
            roles = PEER + OPERATOR * (self._keyring is None)
        origin, data = frames[0], frames[1] if len(frames) == 2 else b""
        if data.startswith(operator.HEADER):
            self._port.send(self._on_operator(data) if OPERATOR in roles else _REFUSED, origin)
        elif PEER in roles:
            self._handlers.packet(origin, data)


async def _has_only_ipv6(host: str) -> bool:
    with suppress(OSError, ValueError), anyio.move_on_after(_OWN_NAME_TIMEOUT):
        return all(family == socket.AF_INET6 for family, _ in await resolve(host, 0))
    return False
