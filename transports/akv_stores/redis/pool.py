"""Connections to a store's servers, each lent to one call at a time.

redis-py's own clients are not used. They retry with back-off, and they pack or parse a whole
pipeline in one step of the loop.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from ssl import SSLCertVerificationError, SSLContext
from typing import Any, TypeVar

from redis import exceptions
from redis.asyncio import SSLConnection
from redis.utils import format_error_message

from akv_stores.redis.connection import RedisConnection
from akv_stores.redis.settings import RedisLogin, RedisSettings, ServerAddress
from akv_stores.shortages import shortage_as_os_error

T = TypeVar("T")
_Talk = Callable[[RedisConnection], Awaitable[T]]


class ConnectionPool:
    def __init__(self, settings: RedisSettings) -> None:
        self._settings = settings
        self._ssl: SSLContext | None = None
        self._idle: dict[ServerAddress, list[RedisConnection]] = {}
        self._hostnames: Mapping[ServerAddress, str] = {}

    async def load_certificates(self) -> None:
        """Load the TLS files once and off the loop, because that takes tens of milliseconds."""
        files: Any = self._settings.tls
        if files is not None and not self._ssl:
            with shortage_as_os_error():
                try:
                    self._ssl = await asyncio.to_thread(SSLConnection(**files).ssl_context.get)
                except (OSError, TypeError) as error:
                    raise ValueError(f"cannot load the store's ssl_* files: {error}") from error

    async def use(self, address: ServerAddress, talk: _Talk[T]) -> T:
        """Call `talk` with a connection that has logged in. It must be safe to call twice."""
        if idle := self._idle.get(address):
            try:
                return await self._lend(address, idle, idle.pop(), talk)
            except exceptions.ConnectionError:  # the server may have restarted since
                self.disconnect(address)
        idle = self._idle.setdefault(address, [])
        return await self._lend(address, idle, await self.connect(address), talk)

    async def connect(
        self, address: ServerAddress, login: RedisLogin | None = None
    ) -> RedisConnection:
        """Return a new connection, which the caller must close. `login` replaces the store's."""
        await self.load_certificates()  # so that TLS never depends on `start` having run
        try:
            connection = await self._dial(address)
        except Exception as error:
            raise exceptions.ConnectionError(format_error_message(str(address), error)) from error
        try:
            await _log_in(connection, login or self._settings.login)
        except BaseException:
            connection.abort()
            raise
        return connection

    def disconnect(self, address: ServerAddress) -> None:
        """Close a server's idle connections now, and the others when their calls end."""
        for connection in self._idle.pop(address, ()):
            connection.abort()

    def keep_only(
        self, addresses: Collection[ServerAddress], hostnames: Mapping[ServerAddress, str]
    ) -> None:
        """Disconnect from all other servers. `hostnames` are those that servers have announced."""
        self._hostnames = hostnames
        for address in self._idle.keys() - addresses:
            self.disconnect(address)

    async def _lend(
        self,
        address: ServerAddress,
        home: list[RedisConnection],
        connection: RedisConnection,
        talk: _Talk[T],
    ) -> T:
        try:
            result = await talk(connection)
        except BaseException:
            connection.abort()
            raise
        if self._idle.get(address) is home:
            home.append(connection)
        else:
            connection.abort()
        return result

    async def _dial(self, address: ServerAddress) -> RedisConnection:
        """Clusters and sentinels often announce IP addresses, which certificates seldom name.

        So a certificate may also be for the server's announced host name, or for the URL's host.
        """

        async def dial(name: str) -> RedisConnection:
            tls: Any = {"ssl": self._ssl, "server_hostname": name} if self._ssl else {}
            loop = asyncio.get_running_loop()
            return (await loop.create_connection(RedisConnection, *address, **tls))[1]

        names = self._hostnames.get(address), address.host, self._settings.seeds[0].host
        *others, last = dict.fromkeys(filter(None, names))
        for name in others:
            with suppress(SSLCertVerificationError):
                return await dial(name)
        return await dial(last)


async def _log_in(connection: RedisConnection, login: RedisLogin) -> None:
    username, password = login.username.encode(), login.password.encode()
    if username or password:
        try:
            await connection.ask(b"AUTH", *([username] if username else []), password)
        except exceptions.AuthenticationWrongNumberOfArgsError:  # Redis before 6 has no users
            await connection.ask(b"AUTH", password)
    if login.database:
        await connection.ask(b"SELECT", b"%d" % login.database)
