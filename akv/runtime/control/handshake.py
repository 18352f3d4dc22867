"""One attempt at ZeroMQ's handshake with a source, and learning how it has ended."""

import enum
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import NamedTuple

import zmq
import zmq.asyncio

from akv.runtime.control.keys import Key
from akv.runtime.control.monitor import Monitor
from akv.runtime.control.packet_socket import PacketSocket
from akv.ticket import Endpoint


class Credentials(NamedTuple):
    own: Key
    source: bytes  # the public key with which the source must answer


class HandshakeResult(enum.IntEnum):
    """How a handshake ended. `HUNG_UP` is not a refusal.

    A source hangs up if it is asked for a key that it does not have, but so does a proxy whose
    source has not started yet.
    """

    ACCEPTED = zmq.EVENT_HANDSHAKE_SUCCEEDED
    HUNG_UP = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    KEY_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH
    NOT_UNDERSTOOD = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL


class DealerSocket:
    """A ZeroMQ DEALER for one connection to one numeric address.

    Given a name, ZeroMQ would resolve it on the one thread that serves every peer, so a slow name
    server would stall them all. It would also try only the first address, and only one pair of
    keys. Raises `OSError` if no socket can be opened.
    """

    def __init__(self, context: zmq.asyncio.Context, name: bytes) -> None:
        self.credentials: Credentials | None = None
        events = sum(HandshakeResult) | zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED
        try:
            with ExitStack() as stack:
                self.port = stack.enter_context(closing(PacketSocket(context, zmq.DEALER)))
                self.port.socket.routing_id = name
                self._monitor = stack.enter_context(closing(Monitor(self.port.socket, events)))
                self.close = stack.pop_all().close
        except zmq.ZMQError as error:
            raise OSError(error.errno, error.strerror) from None

    async def shake_hands(
        self, endpoint: Endpoint, credentials: Credentials | None, unreachable: Callable[[], None]
    ) -> HandshakeResult:
        """Dial until something answers, and call `unreachable` each time that nothing does."""
        socket, self.credentials = self.port.socket, credentials
        if credentials is not None:
            socket.curve_publickey, socket.curve_secretkey = credentials.own
            socket.curve_serverkey = credentials.source
        socket.ipv6 = ":" in endpoint.host
        socket.connect(endpoint.address)
        while (event := (await self._monitor.next()).kind) == zmq.EVENT_CONNECT_RETRIED:
            unreachable()
        return (
            HandshakeResult.HUNG_UP if event == zmq.EVENT_DISCONNECTED else HandshakeResult(event)
        )

    def abandon(self) -> None:
        """Close at once. If it lingered, it would dial again and displace its successor."""
        self.port.socket.linger = 0
        self.close()

    async def lost(self) -> None:
        while (await self._monitor.next()).kind != zmq.EVENT_DISCONNECTED:
            pass
