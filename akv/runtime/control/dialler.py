"""The control connections that a process dials, one for each address."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import anyio.lowlevel
import zmq.asyncio
from anyio.abc import TaskGroup

from akv.protocol.actions import Origin
from akv.runtime.control.connection import ControlConnection
from akv.runtime.control.keyring import Keyring
from akv.runtime.control.keys import Keys
from akv.ticket import Endpoint

FOR_MEMORY = b"memory "
"""A routing id starts with this if its packets are for the sender of the memory tier."""


@dataclass
class Handlers:
    packet: Callable[[Origin, bytes], None]
    paused: Callable[[], None]  # called after the packets of one turn of the loop
    refused: Callable[[str, str], None]  # a source has refused us, for this reason
    warn: Callable[[str, str], None]  # we refused a caller, or a source hangs up


class Dialler:
    """Dials an address when it is first sent a packet, and keeps the connection until `hang_up`.

    Args:
        paused: Is told, after each turn's packets, whether some are left.
    """

    def __init__(
        self,
        context: zmq.asyncio.Context,
        keyring: Keyring | None,
        tasks: TaskGroup,
        handlers: Handlers,
        paused: Callable[[bool], None] = lambda _: None,
    ) -> None:
        self.connections: dict[str, ControlConnection] = {}
        self._context, self._keyring, self._tasks = context, keyring, tasks
        self._handlers, self._paused = handlers, paused
        self._checked_keys = keyring and keyring.keys  # those that the connections last met
        self._names: dict[str, bytes] = {}  # a session is bound to its routing id

    def send(self, address: str, data: bytes) -> None:
        """Raise `OSError` if `address` needs a socket and none can be opened."""
        (self.connections.get(address) or self._dial(address)).send(data)

    def hang_up(self, address: str) -> None:
        self._names.pop(address, None)
        if connection := self.connections.pop(address, None):
            connection.close()

    async def rekey(self, keys: Keys) -> None:
        if keys is not self._checked_keys:
            self._checked_keys = keys
            for connection in list(self.connections.values()):
                connection.rekey(keys)
                await anyio.lowlevel.checkpoint()

    def close(self) -> None:
        for connection in self.connections.values():
            connection.close()

    def _dial(self, address: str) -> ControlConnection:
        endpoint, warn = Endpoint.parse(address), partial(self._handlers.warn, address)
        fresh = FOR_MEMORY * endpoint.memory + secrets.token_hex(8).encode()
        name = self._names.setdefault(address, fresh)
        connection = ControlConnection(self._context, endpoint, name, self._keyring, warn)
        self.connections[address] = connection
        self._tasks.start_soon(self._attend, connection, address)
        return connection

    async def _attend(self, connection: ControlConnection, address: str) -> None:
        if refusal := await connection.serve(partial(self._from_source, address), self._paused):
            self.connections.pop(address).close()
            self._handlers.refused(address, refusal)

    def _from_source(self, address: str, frames: list[bytes], user: str) -> None:
        if frames != [b""]:  # an empty frame replaces a packet that the source had no memory for
            self._handlers.packet(address, frames[0] if len(frames) == 1 else b"")
