"""Keeping a control connection to one source, which may have several addresses and keys."""

from collections import deque
from collections.abc import Callable
from functools import partial

import anyio
import anyio.lowlevel
import zmq
import zmq.asyncio

from akv.backends import resolve
from akv.runtime.control.handshake import Credentials, DealerSocket, HandshakeResult
from akv.runtime.control.keyring import Keyring
from akv.runtime.control.keys import Keys
from akv.runtime.control.packet_socket import Deliver
from akv.runtime.listen_and_dial import race
from akv.ticket import Endpoint, parse_host

_LOOK_UP_EVERY = 1.0  # while the source does not answer
_PAUSE = 0.15  # between two connections to an address that hangs up
_HANG_UPS = 3  # in a row; one may be a source that is exiting
_MOST_UNSENT = 1000  # packets, as in a ZeroMQ socket
_OTHER_KEY = "its key is not the one that peers= gives for it, which by default is our own"
_REFUSALS = {
    HandshakeResult.KEY_REFUSED: "the source does not accept this runtime's key",
    HandshakeResult.NOT_UNDERSTOOD: "only one side has a key, or the source is not akv",
}


class ControlConnection:
    """Dials one source, and dials again when the connection is lost.

    Packets wait while there is no connection. The last packet on a lost connection is sent again,
    since it may not have arrived. Raises `OSError` if no socket can be opened.
    """

    def __init__(
        self,
        context: zmq.asyncio.Context,
        endpoint: Endpoint,
        name: bytes,
        keyring: Keyring | None,
        warn: Callable[[str], None],
    ) -> None:
        self.reached: Endpoint | None = None  # the numeric address of the last connection
        self._endpoint, self._keyring, self._warn = endpoint, keyring, warn
        self._open = partial(DealerSocket, context, name)
        self._unused: DealerSocket | None = self._open()
        self._dealer: DealerSocket | None = None  # once its handshake has succeeded
        self._unsent = deque[bytes](maxlen=_MOST_UNSENT)
        self._last: bytes | None = None
        self._refusal: str | None = None
        self._hang_ups = 0
        self._serving, self._reading = anyio.CancelScope(), anyio.CancelScope()

    def send(self, data: bytes) -> None:
        self._last = data
        if self._dealer is None:
            self._unsent.append(data)
        else:
            self._dealer.port.send(data)

    async def serve(
        self, deliver: Deliver, paused: Callable[[bool], None] = lambda _: None
    ) -> str | None:
        """Connect, read and reconnect. Return the reason if the source refuses us.

        It returns `None` after `close`. If it is cancelled the connection stays open, and a later
        call takes it up.
        """
        if self._serving.cancel_called:
            return None
        with anyio.CancelScope() as self._serving:
            while True:
                soonest = anyio.current_time() + _PAUSE
                while self._dealer is None:
                    refusal = await self._connect()
                    await anyio.lowlevel.checkpoint_if_cancelled()
                    if refusal is not None:
                        return refusal
                await self._read(self._dealer, deliver, paused)
                await anyio.sleep_until(soonest)
        return None

    def rekey(self, keys: Keys) -> None:
        """Drop the connection if it was made with a key that has gone."""
        used = self._dealer and self._dealer.credentials
        if used and not (used.own in keys.own and used.source in keys.of(self._endpoint)):
            self._reading.cancel()

    def close(self) -> None:
        self._serving.cancel()
        for dealer in filter(None, [self._dealer, self._unused]):
            dealer.close()

    async def _read(
        self, dealer: DealerSocket, deliver: Deliver, paused: Callable[[bool], None]
    ) -> None:
        async with anyio.create_task_group() as tasks:
            self._reading = tasks.cancel_scope
            if self._keyring is not None:
                self.rekey(self._keyring.keys)  # they may have changed during the handshake
            while self._unsent and not self._reading.cancel_called:
                dealer.port.send(self._unsent.popleft())
            tasks.start_soon(dealer.port.read, deliver, paused)
            await dealer.lost()
            while dealer.port.unread:  # a source's last packets may hold its reports
                dealer.port.look()
                await anyio.lowlevel.checkpoint()
            tasks.cancel_scope.cancel()
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._dealer = None
        dealer.abandon()
        if self._last is not None and not self._unsent:
            self._unsent.append(self._last)

    async def _connect(self) -> str | None:
        """Try the addresses that the host has now. Return a refusal, if none of them accepts us."""
        self._refusal = None
        try:
            found = await resolve(self._endpoint.bare_host, 0)
            hosts = [parse_host(address[0]) for _, address in found]
        except (OSError, ValueError):
            hosts = []
        async with anyio.create_task_group() as tasks:
            await race(tasks, partial(self._dial, won=tasks.cancel_scope), hosts)
            if self._refusal is None:
                await anyio.sleep(_LOOK_UP_EVERY)  # the attempts go on meanwhile
            tasks.cancel_scope.cancel()
        return self._refusal if self._dealer is None else None

    async def _dial(self, host: str, failed: Callable[[], None], won: anyio.CancelScope) -> None:
        while True:
            try:
                outcome = await self._try_keys(Endpoint(host, self._endpoint.port), failed)
            except (OSError, MemoryError, zmq.ZMQError) as error:
                self._warn(f"no socket could be opened to it, and it is dialled again: {error!r}")
            else:
                if outcome is HandshakeResult.ACCEPTED:
                    self._hang_ups = 0
                    won.cancel()
                    return
                if outcome in _REFUSALS:
                    self._refusal = _REFUSALS[outcome]
                    failed()
                    return
                self._count_hang_up()
            failed()
            await anyio.sleep(_PAUSE)

    async def _try_keys(
        self, endpoint: Endpoint, unreachable: Callable[[], None]
    ) -> HandshakeResult:
        """Try each pair of keys, since a source hangs up on a caller that expects another key."""
        if self._keyring is None:
            return await self._try(endpoint, None, unreachable)
        keys, outcome = await self._keyring.current(), HandshakeResult.HUNG_UP
        for source in keys.of(self._endpoint):
            for own in keys.own:
                outcome = await self._try(endpoint, Credentials(own, source), unreachable)
                if outcome is not HandshakeResult.KEY_REFUSED:
                    break
            if outcome is not HandshakeResult.HUNG_UP:
                break
        return outcome

    async def _try(
        self, endpoint: Endpoint, credentials: Credentials | None, unreachable: Callable[[], None]
    ) -> HandshakeResult:
        await anyio.lowlevel.checkpoint_if_cancelled()
        dealer, self._unused = self._unused or self._open(), None
        try:
            outcome = await dealer.shake_hands(endpoint, credentials, unreachable)
            if outcome is HandshakeResult.ACCEPTED:
                self._dealer, self.reached = dealer, endpoint
            return outcome
        finally:
            if dealer is not self._dealer:
                dealer.abandon()

    def _count_hang_up(self) -> None:
        self._hang_ups += 1
        if self._hang_ups == _HANG_UPS:
            keys = _OTHER_KEY if self._keyring else "it has a key and we have none"
            self._warn(f"the source hangs up on the handshake: either it is not up yet, or {keys}")
