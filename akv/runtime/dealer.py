"""The socket that dials one source."""

import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress

import anyio
import zmq
import zmq.asyncio

from akv.backends import resolve
from akv.runtime import handshakes
from akv.runtime.keys import Keys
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
                self.socket = on_error.enter_context(context.socket(zmq.DEALER))
                self.socket.routing_id = name
                self._monitor = handshakes.prepare(self.socket, address, keys)
                on_error.pop_all()
        except zmq.ZMQError as error:
            raise OSError(error.errno, error.strerror) from None

    def send(self, data: bytes) -> None:
        if self._dialled is None:
            self._unsent = data
        else:
            send_or_drop(self.socket, [data])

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
        self.socket.disable_monitor()  # first, or an event would block ZeroMQ's thread for ever
        self._monitor.close()
        self.socket.close()

    def _dial(self, host: str, *, ipv6: bool) -> None:
        address = Endpoint(f"[{host}]" if ipv6 else host, self._endpoint.port).address
        if address != self._dialled:
            if self._dialled is not None:
                self.socket.disconnect(self._dialled)
            self._dialled, self.socket.ipv6 = None, ipv6
            self.socket.connect(address)
            self._dialled = address
        if self._unsent is not None:
            self.send(self._unsent)
            self._unsent = None


def send_or_drop(to: zmq.asyncio.Socket, frames: list[bytes]) -> None:
    error = to.send_multipart(frames, zmq.DONTWAIT).exception()  # type: ignore[attr-defined]
    if error is not None and not isinstance(error, zmq.Again):
        raise error
