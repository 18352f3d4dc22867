"""Connections to one server, each lent to one call at a time.

redis-py's own client is not used. It retries with back-off, and it packs or parses a whole pipeline
in one step of the loop.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from ssl import SSLContext
from typing import Any, TypeVar

from redis import exceptions
from redis.asyncio import SSLConnection
from redis.utils import format_error_message

from akv_stores.limiter import CallLimiter
from akv_stores.redis.connection import RedisConnection
from akv_stores.shortages import failure, shortage_as_os_error

T = TypeVar("T")
_Talk = Callable[[RedisConnection], Awaitable[T]]


class ConnectionPool:
    """`server` has `host`, `port` and `db`, and may have a login and the `ssl_*` options."""

    def __init__(self, server: Mapping[str, Any], tls: bool, timeout: float) -> None:
        self._server, self._tls, self.timeout = server, tls, timeout
        self._ssl: SSLContext | None = None
        self._idle: list[RedisConnection] = []

    async def load_certificates(self) -> None:
        """Load the TLS files once and off the loop, because that takes tens of milliseconds."""
        if self._tls and not self._ssl:
            with shortage_as_os_error():
                try:
                    context = SSLConnection(**self._server).ssl_context
                    self._ssl = await asyncio.to_thread(context.get)
                except (OSError, TypeError) as error:
                    raise ValueError(f"cannot load the store's ssl_* files: {error}") from error

    async def run(self, limiter: CallLimiter, talk: _Talk[T]) -> T:
        """Wait for a turn, and call `talk` with a connection. It must be safe to call twice.

        Raises:
            OSError: For any failure. If it was redis-py's, that is its `__cause__`.
        """
        try:
            with shortage_as_os_error():
                async with limiter.take():
                    return await self._use_any(talk)
        except TimeoutError:
            raise TimeoutError(f"Redis did not answer within {self.timeout:g} s") from None
        except (exceptions.RedisError, ValueError) as error:  # ValueError: it is not Redis
            reason = str(error)
            if password := self._server.get("password"):
                reason = reason.replace(password, "***")
            message = f"Redis failed with {type(error).__name__}: {reason}"
            raise failure(message, error.__context__) from error

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().abort()

    async def _use_any(self, talk: _Talk[T]) -> T:
        if self._idle:
            try:
                return await self._use(self._idle.pop(), talk)
            except exceptions.ConnectionError:  # the server may have restarted since
                await self.close()
        return await self._use(await self._connect(), talk, new=True)

    async def _use(self, connection: RedisConnection, talk: _Talk[T], *, new: bool = False) -> T:
        try:
            if new:
                await self._log_in(connection)
            result = await talk(connection)
        except BaseException:
            connection.abort()
            raise
        self._idle.append(connection)
        return result

    async def _connect(self) -> RedisConnection:
        await self.load_certificates()  # so that TLS never depends on `start` having run
        host, port, loop = self._server["host"], self._server["port"], asyncio.get_running_loop()
        try:
            return (await loop.create_connection(RedisConnection, host, port, ssl=self._ssl))[1]
        except Exception as error:
            raise exceptions.ConnectionError(
                format_error_message(f"{host}:{port}", error)
            ) from error

    async def _log_in(self, connection: RedisConnection) -> None:
        username, password = self._server.get("username"), self._server.get("password", "")
        if username or password:
            try:
                await connection.exchange([("AUTH", *([username] if username else []), password)])
            except exceptions.AuthenticationWrongNumberOfArgsError:  # Redis before 6 has no users
                await connection.exchange([("AUTH", password)])
        if self._server["db"]:
            await connection.exchange([("SELECT", self._server["db"])])
