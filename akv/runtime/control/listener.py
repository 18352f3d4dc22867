"""The socket on which a runtime listens, and checking the keys of its callers."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing

import anyio.lowlevel
import zmq
import zmq.asyncio
from anyio.abc import TaskGroup

from akv.runtime.control.keyring import Keyring
from akv.runtime.control.keys import Keys
from akv.runtime.control.monitor import Monitor
from akv.runtime.control.packet_socket import PacketSocket
from akv.ticket import Endpoint, parse_host

PEER, OPERATOR = "peer ", "operator "  # a caller's user id has its roles

_ZAP = "inproc://zeromq.zap.01"


class ControlListener:
    """A ZeroMQ ROUTER that accepts from a duplicate of `listening`, which must outlive it.

    ZeroMQ can neither change a listener's key nor drop one of its connections. To do either, this
    class binds again. The port stays open meanwhile, and callers reconnect.
    """

    def __init__(
        self, context: zmq.asyncio.Context, listening: socket.socket, keyring: Keyring | None
    ) -> None:
        host, port, *_ = listening.getsockname()
        self.endpoint = Endpoint(parse_host(host), port)
        self.callers: set[int] = set()  # their descriptors, which are known only with keys
        self._listening, self._keyring = listening, keyring
        self._admitted: set[tuple[bytes, str]] = set()  # keys and their roles
        with ExitStack() as stack:
            if keyring is not None:
                # With nobody to ask, ZeroMQ would accept any key. So this is closed last.
                self._authenticator = stack.enter_context(context.socket(zmq.REP))
                self._authenticator.bind(_ZAP)
            self.port = stack.enter_context(closing(PacketSocket(context, zmq.ROUTER)))
            self._socket = self.port.socket
            self._socket.router_handover = 1  # a peer that reconnects keeps its routing id
            if keyring is not None:
                events = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
                self._monitor = stack.enter_context(closing(Monitor(self._socket, events)))
                self.port.identifies = bool(keyring.keys.operators)
                self._socket.curve_server, self._socket.zap_domain = True, b"akv"
            self._listen(os.dup(listening.fileno()))
            self.close = stack.pop_all().close

    def guard(self, tasks: TaskGroup, warn: Callable[[str, str], None]) -> None:
        if self._keyring is not None:
            tasks.start_soon(self._admit, self._keyring, warn)
            tasks.start_soon(self._count_callers, self._keyring)

    def rekey(self, keys: Keys) -> None:
        """Drop every connection, if the first key has changed or a caller's has lost a role.

        Raises:
            OSError: No descriptor is free, and nothing has changed.
        """
        revoked = any(role not in _roles_of(key, keys) for key, role in self._admitted)
        if revoked or keys.own[0] != self._key:
            descriptor = os.dup(self._listening.fileno())
            self._socket.unbind(self._socket.last_endpoint)  # type: ignore[arg-type]
            self._admitted.clear()
            self.callers.clear()
            self._listen(descriptor)

    def _listen(self, descriptor: int) -> None:
        if self._keyring is not None:
            self._key = self._keyring.keys.own[0]
            self._socket.curve_secretkey = self._key.secret
        self._socket.use_fd = descriptor  # ZeroMQ closes it
        self._socket.bind(self.endpoint.address)
        self.port.look()

    async def _admit(self, keyring: Keyring, warn: Callable[[str, str], None]) -> None:
        while True:
            await anyio.lowlevel.checkpoint()
            (
                version,
                request,
                _,
                host,
                _,
                mechanism,
                *shown,
            ) = await self._authenticator.recv_multipart()
            key = shown[0] if mechanism == b"CURVE" else b""
            roles = _roles_of(key, await keyring.current())
            self._admitted.update((key, role) for role in roles)
            status, user = b"200" if roles else b"400", "".join(roles).encode()
            await self._authenticator.send_multipart([version, request, status, b"", user, b""])
            if not roles:
                warn(host.decode(), "its key is not in peers= or operators=")

    async def _count_callers(self, keyring: Keyring) -> None:
        while True:
            kind, descriptor = await self._monitor.next()
            if kind == zmq.EVENT_ACCEPTED:
                self.callers.add(descriptor)
                keyring.wake()  # the caller may expect a key that we have not read yet
            else:
                self.callers.discard(descriptor)


def _roles_of(key: bytes, keys: Keys) -> list[str]:
    return [PEER] * (key in keys.accepted) + [OPERATOR] * (key in keys.operators)
