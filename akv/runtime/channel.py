"""The control plane's sockets: one ROUTER that listens, and a DEALER for each dialled address."""

import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import anyio
import anyio.lowlevel
import zmq
import zmq.asyncio
from anyio.abc import TaskGroup

from akv.errors import AddressError
from akv.protocol.actions import Origin
from akv.protocol.wire import MAX_PACKET_BYTES
from akv.ticket import Endpoint

Deliver = Callable[[Origin, bytes], None]

_LINGER_MS = 200  # lets a last acknowledgement out
_CATCH_UP_STEPS = 256  # bounded, or a flood of packets would put deadlines off for ever


@dataclass
class _Port:
    socket: zmq.asyncio.Socket
    reader: anyio.CancelScope = field(default_factory=anyio.CancelScope)


class Channel:
    """Sends without waiting, and drops what does not fit: the protocol repeats what matters."""

    def __init__(self) -> None:
        self._context = zmq.asyncio.Context()
        self._context.setsockopt(zmq.LINGER, _LINGER_MS)
        self._context.setsockopt(zmq.MAXMSGSIZE, MAX_PACKET_BYTES)
        self._router = _Port(self._context.socket(zmq.ROUTER))
        self._router.socket.router_handover = 1  # a peer that reconnects keeps its routing id
        self._dealers: dict[str, _Port] = {}

    async def bind(self, listen: Endpoint) -> Endpoint:
        """Listen, and return the numeric host and the port that were bound."""
        family = socket.AF_INET6 if listen.host.startswith("[") else socket.AF_INET
        try:
            found = await anyio.getaddrinfo(listen.host.strip("[]"), None, family=family)
            host = found[0][4][0]
            self._router.socket.ipv6 = family == socket.AF_INET6
            host = f"[{host}]" if family == socket.AF_INET6 else host
            self._router.socket.bind(Endpoint(host, listen.port).address)
        except (OSError, UnicodeError, zmq.ZMQError) as error:
            raise AddressError(f"cannot listen on {listen.address}: {error}") from None
        return Endpoint.parse(self._router.socket.getsockopt_string(zmq.LAST_ENDPOINT))

    def serve(self, tasks: TaskGroup, deliver: Deliver) -> None:
        self._tasks, self._deliver = tasks, deliver
        tasks.start_soon(self._read, self._router, None)

    def send(self, to: Origin, data: bytes) -> None:
        """Raise `OSError` if `to` needs a socket and none can be opened."""
        if isinstance(to, bytes):
            sent = self._router.socket.send_multipart([to, data], zmq.DONTWAIT)
        else:
            sent = (self._dealers.get(to) or self._dial(to)).socket.send(data, zmq.DONTWAIT)
        error = sent.exception()  # type: ignore[attr-defined]
        if error is not None and not isinstance(error, zmq.Again):
            raise error

    def hang_up(self, address: str) -> None:
        if port := self._dealers.pop(address, None):
            port.reader.cancel()
            port.socket.close()

    async def catch_up(self) -> None:
        """Let readers deliver what has arrived, so that a stalled loop is not taken for silence."""
        for _ in range(_CATCH_UP_STEPS):
            ports = self._router, *self._dealers.values()
            unread = any(int(port.socket.get(zmq.EVENTS)) & zmq.POLLIN for port in ports)
            await anyio.lowlevel.checkpoint()
            if not unread:
                return

    async def close(self) -> None:
        for port in self._router, *self._dealers.values():
            port.socket.close()
        await anyio.to_thread.run_sync(self._context.term)

    def _dial(self, address: str) -> _Port:
        try:
            with ExitStack() as on_error:
                dealer = on_error.enter_context(self._context.socket(zmq.DEALER))
                dealer.routing_id = secrets.token_hex(8).encode()
                dealer.ipv6 = "[" in address
                dealer.connect(address)
                on_error.pop_all()
        except zmq.ZMQError as error:
            raise OSError(error.errno, error.strerror) from None
        self._dealers[address] = port = _Port(dealer)
        self._tasks.start_soon(self._read, port, address)
        return port

    async def _read(self, port: _Port, address: str | None) -> None:
        with port.reader:
            while True:
                await anyio.lowlevel.checkpoint()  # a recv that has its packet does not yield
                frames = await port.socket.recv_multipart()
                self._deliver(address or frames[0], frames[-1])
