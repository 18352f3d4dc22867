"""All the control sockets of a runtime: one that listens, and one for each dialled source."""

import math
import socket
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial

import anyio
import anyio.lowlevel
import zmq
from anyio.abc import TaskGroup

from akv.backends import resolve
from akv.errors import AddressError, TransportError
from akv.protocol import operator, queries
from akv.protocol.actions import Origin
from akv.runtime.control.context import end_context, start_context
from akv.runtime.control.dialler import FOR_MEMORY, Dialler, Handlers
from akv.runtime.control.keyring import Keyring
from akv.runtime.control.keys import Keys
from akv.runtime.control.listener import OPERATOR, PEER, ControlListener
from akv.runtime.control.queries import QueryClient
from akv.runtime.listen_and_dial import listen_on
from akv.settings import Settings
from akv.ticket import Endpoint
from akv.trust import TrustedPeers

_OWN_NAME_TIMEOUT = 2.0
_CATCH_UP = 0.25  # seconds at most, or a flood of packets would put deadlines off for ever
_NO_OPERATOR = "this needs an operator's key: one whose public half is in the runtime's operators="
_REFUSED = operator.encode(operator.OperatorReply(refusal=_NO_OPERATOR))

RequestHandler = Callable[[bytes, Callable[[bytes], None]], None]
"""Takes the request of a caller who has been authorised, and a function that replies."""


class ControlSockets:
    """Sends without waiting, and drops a packet that does not fit. The protocol repeats it."""

    def __init__(self, settings: Settings, keys: Keys | None, on_operator: RequestHandler) -> None:
        self._settings, self._on_operator = settings, on_operator
        self._keyring = None if keys is None else Keyring(keys)
        self._exits = AsyncExitStack()
        self._diallers: list[Dialler] = []
        self._memory: Handlers | None = None  # those of the memory tier's sender, while it runs
        self._memory_called = False  # in this turn
        self.on_query: RequestHandler = lambda data, reply: None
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
        self._handlers = handlers
        self._dialler = Dialler(self._context, self._keyring, tasks, handlers, self._paused)
        self._diallers.append(self._dialler)
        tasks.start_soon(self._port.read, self._from_caller, self._paused)
        self._listener.guard(tasks, handlers.warn)
        if self._keyring is not None:
            tasks.start_soon(self._keyring.follow, self._in_use, self._rekey)

    def serve_memory(self, tasks: TaskGroup, handlers: Handlers) -> None:
        """Pass on the packets for the memory tier's sender too, until `tasks` is cancelled."""

        async def attend() -> None:
            self._memory = handlers
            try:
                await anyio.sleep_forever()
            finally:
                self._memory = None

        tasks.start_soon(attend)

    def query_client(self, tasks: TaskGroup, trusted: TrustedPeers) -> QueryClient:
        client = QueryClient(self._context, self._keyring, tasks, trusted, self._settings.max_peers)
        self._diallers.append(client.dialler)
        return client

    def send(self, to: Origin, data: bytes) -> None:
        """Raise `OSError` if `to` needs a socket and none can be opened."""
        if isinstance(to, bytes):
            self._port.send(data, to)
        else:
            self._dialler.send(to, data)

    def reaches(self, to: Origin) -> bool:
        """Whether `send` would need no new socket."""
        return isinstance(to, bytes) or to in self._dialler.connections

    def hang_up(self, address: str) -> None:
        self._dialler.hang_up(address)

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
        for dialler in self._diallers:
            dialler.close()
        await self._exits.aclose()

    def _in_use(self) -> bool:
        return bool(self._listener.callers) or any(each.connections for each in self._diallers)

    async def _rekey(self, keys: Keys) -> None:
        with suppress(OSError):  # it is tried again after the next reading
            self._listener.rekey(keys)
        for dialler in self._diallers:
            await dialler.rekey(keys)

    def _paused(self, behind: bool) -> None:
        if behind:
            self._behind_at = time.monotonic()
        self._handlers.paused()
        if self._memory_called and self._memory is not None:
            self._memory_called = False
            self._memory.paused()

    def _from_caller(self, frames: list[bytes], roles: str) -> None:
        """Pass a packet on by its caller's roles. With no keys, every caller has both roles."""
        if not self._port.identifies:
            roles = PEER + OPERATOR * (self._keyring is None)
        origin, data = frames[0], frames[1] if len(frames) == 2 else b""
        if data.startswith(operator.HEADER):
            if OPERATOR in roles:
                self._on_operator(data, partial(self.send, origin))
            else:
                self._port.send(_REFUSED, origin)
        elif PEER not in roles:
            return
        elif data.startswith(queries.HEADER):
            self.on_query(data, partial(self.send, origin))
        elif not origin.startswith(FOR_MEMORY):
            self._handlers.packet(origin, data)
        elif self._memory is not None:
            self._memory_called = True
            self._memory.packet(origin, data)


async def _has_only_ipv6(host: str) -> bool:
    with suppress(OSError, ValueError), anyio.move_on_after(_OWN_NAME_TIMEOUT):
        return all(family == socket.AF_INET6 for family, _ in await resolve(host, 0))
    return False
