"""Connections to one server, each lent to one call at a time.

redis-py's own client retries with back-off, and packs or parses a whole pipeline in one step of the
loop, so only its connections are used.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from redis import exceptions
from redis.asyncio import Connection, SSLConnection

from akv_stores.shortages import failure, shortage_as_os_error
from akv_stores.turns import Turns

T = TypeVar("T")

_READ_SIZE = 1 << 20


class _Line(NamedTuple):
    connection: Connection
    transport: asyncio.WriteTransport

    async def drop(self) -> None:
        # `disconnect` alone keeps the socket until a frozen server has taken all that is unsent.
        self.transport.abort()
        await self.connection.disconnect(nowait=True)


class Pool:
    def __init__(self, server: Mapping[str, Any], tls: bool, timeout: float) -> None:
        self._server, self._timeout = server, timeout
        self._kind = SSLConnection if tls else Connection
        self._certificates: Any = None
        self._idle: list[_Line] = []

    def turns(self, connections: int) -> Turns:
        return Turns(connections, self._timeout)

    async def load_certificates(self) -> None:
        """Once and off the loop, as it takes tens of milliseconds."""
        if isinstance(connection := self._connection(), SSLConnection):
            with shortage_as_os_error():
                try:
                    await asyncio.to_thread(connection.ssl_context.get)
                except (OSError, TypeError) as error:
                    raise ValueError(f"cannot load the store's ssl_* files: {error}") from error
            self._certificates = connection.ssl_context

    async def run(self, turns: Turns, talk: Callable[[Connection], Awaitable[T]]) -> T:
        """Wait for a turn and `talk`, which must read every reply and be safe to repeat.

        Raises:
            OSError: For any failure. If it was redis-py's, that is its `__cause__`.
        """
        try:
            with shortage_as_os_error():
                async with turns.take():
                    return await self._use_any(talk)
        except TimeoutError:
            raise TimeoutError(f"Redis did not answer within {self._timeout:g} s") from None
        except (exceptions.RedisError, ValueError) as error:  # the latter if it is no Redis
            reason = str(error)
            if password := self._server.get("password"):
                reason = reason.replace(password, "***")
            message = f"Redis failed with {type(error).__name__}: {reason}"
            raise failure(message, error.__context__) from error

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().drop()

    def _connection(self) -> Connection:
        connection = self._kind(
            **self._server,
            protocol=2,
            socket_timeout=None,
            socket_connect_timeout=None,
            socket_read_size=_READ_SIZE,
        )
        if isinstance(connection, SSLConnection) and self._certificates:
            connection.ssl_context = self._certificates
        return connection

    async def _dial(self) -> _Line:
        connection = self._connection()
        try:
            await connection.connect()  # type: ignore[no-untyped-call]
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        assert connection._writer is not None
        return _Line(connection, connection._writer.transport)

    async def _use_any(self, talk: Callable[[Connection], Awaitable[T]]) -> T:
        if self._idle:
            try:
                return await self._use(self._idle.pop(), talk)
            except exceptions.ConnectionError:  # the server may have restarted since
                await self.close()
        return await self._use(await self._dial(), talk)

    async def _use(self, line: _Line, talk: Callable[[Connection], Awaitable[T]]) -> T:
        try:
            result = await talk(line.connection)
        except BaseException:
            await line.drop()  # its unread replies must never answer another call
            raise
        self._idle.append(line)
        return result
