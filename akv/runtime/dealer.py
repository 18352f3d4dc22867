"""The socket that dials one source."""

import socket
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

import anyio
import zmq
import zmq.asyncio

from akv.backends import resolve
from akv.runtime import handshakes
from akv.runtime.keys import Keys
from akv.runtime.port import Port
from akv.ticket import Endpoint

_LOOK_UP_EVERY = 1.0  # while the source does not answer


class Dealer:
    """Raises `OSError` if no socket can be opened.

    ZeroMQ gets numeric addresses only. It would resolve a name on the one thread that serves every
    peer, so that a slow name server would stall them all.
    """

    def __init__(
        self, context: zmq.asyncio.Context, address: str, name: bytes, keys: Keys | None
    ) -> None:
        self.tasks = anyio.CancelScope()
        self._endpoint, self._keyed = Endpoint.parse(address), keys is not None
        self._dialled: str | None = None
        self._unsent: bytes | None = None  # the last packet, until there is an address
        self._unanswered = anyio.Event()
        try:
            with ExitStack() as on_error:
                self.port = on_error.enter_context(closing(Port(context, zmq.DEALER)))
                self._socket = self.port.socket
                self._socket.routing_id = name
                self._monitor = handshakes.prepare(self._socket, address, keys)
                on_error.pop_all()
        except zmq.ZMQError as error:
            raise OSError(error.errno, error.strerror) from None

    def send(self, data: bytes) -> None:
        if self._dialled is None:
            self._unsent = data
        else:
            self.port.send(data)

    async def follow(self) -> None:
        """Dial the address that the host has now, and look again for as long as nobody answers."""
        while True:
            with suppress(OSError, UnicodeError, zmq.ZMQError):
                family, (host, *_) = (await resolve(self._endpoint.host.strip("[]"), 0))[0]
                self._dial(host, ipv6=family == socket.AF_INET6)
            if self._dialled is not None:
                await self._unanswered.wait()
            await anyio.sleep(_LOOK_UP_EVERY)
            self._unanswered = anyio.Event()

    async def refusal(self, suspect: Callable[[str], None]) -> str:
        """Return the cause, if the source ever refuses us."""
        return await handshakes.refusal(
            self._monitor, lambda: self._unanswered.set(), suspect, keyed=self._keyed
        )

    def close(self) -> None:
        self.tasks.cancel()
        self._socket.disable_monitor()  # first, or an event would block ZeroMQ's thread for ever
        self._monitor.close()
        self.port.close()

    def _dial(self, host: str, *, ipv6: bool) -> None:
        address = Endpoint(f"[{host}]" if ipv6 else host, self._endpoint.port).address
        if address != self._dialled:
            if self._dialled is not None:
                self._socket.disconnect(self._dialled)
            self._dialled, self._socket.ipv6 = None, ipv6
            self._socket.connect(address)
            self.port.look()
            self._dialled = address
        if self._unsent is not None:
            self.send(self._unsent)
            self._unsent = None
