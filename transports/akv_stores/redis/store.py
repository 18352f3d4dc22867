"""The Redis store's calls. Each is a pipeline to each shard, run in short steps of the loop."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import compress

from redis import exceptions

from akv.backends import Region
from akv_stores.limiter import CallLimiter
from akv_stores.redis.capacity import ServerCapacity
from akv_stores.redis.connection import pack
from akv_stores.redis.discovery import PROBES, SettingsMismatchError
from akv_stores.redis.pool import ConnectionPool
from akv_stores.redis.router import CommandRouter
from akv_stores.redis.scanning import scan
from akv_stores.redis.settings import RedisSettings
from akv_stores.shortages import failure, shortage_as_os_error

_CALLS = 4  # at once of each kind, so that none waits for another kind

_REFUSALS = exceptions.NoPermissionError, SettingsMismatchError
_ADVICE = {
    "DB index": "",
    "SELECT is not allowed": " A cluster has only database 0.",
    "unknown command .SENTINEL": " The options master and sentinel_* need a sentinel's address.",
    "unknown command": "",
}
_LOGIN_ADVICE = " For a sentinel that has a login of its own, give sentinel_password."


class RedisStore:
    memory = ("cpu",)
    batch = 65_536

    def __init__(self, settings: RedisSettings) -> None:
        self._settings, self._pool = settings, ConnectionPool(settings)
        self._router = CommandRouter(settings, self._pool)
        self._capacity = ServerCapacity(settings, self._pool, self._router)
        self._ttl = b"%d" % settings.ttl if settings.ttl else None
        self._lookups, self._reads, self._writes, self._upkeep = (
            CallLimiter(_CALLS, settings.timeout) for _ in range(4)
        )

    def capacity(self, size: int) -> int:
        return self._capacity.of(size)

    async def start(self, regions: list[Region]) -> None:
        await self._pool.load_certificates()
        try:
            await self.has(PROBES)
        except OSError as error:
            if (advice := _advice(error.__cause__)) is not None:
                raise ValueError(f"the server refuses the store's URL. {error}{advice}") from None
        else:
            await self._capacity.learn()

    async def has(self, names: Sequence[str]) -> list[bool]:
        async with self._turn(self._lookups):
            return await self._exist(names)

    async def read(self, names: Sequence[str], buffers: Sequence[memoryview]) -> list[int | None]:
        def command(key: bytes, index: int) -> bytes:
            # The range includes its end, so one byte more shows a value that does not fit.
            return pack(b"GETRANGE", key, b"0", b"%d" % len(buffers[index]))

        async with self._turn(self._reads):
            sizes = await self._router.each(names, command, buffers)
            # GETRANGE answers alike for no value and for an empty one.
            unsure = [index for index, size in enumerate(sizes) if size == 0]
            found = await self._sizes([names[index] for index in unsure])
        for index in unsure:
            sizes[index] = 0 if found.get(names[index]) == 0 else None
        return sizes

    async def write(self, names: Sequence[str], buffers: Sequence[memoryview]) -> None:
        expiry = (b"PX", self._ttl) if self._ttl else ()
        async with self._turn(self._writes):
            await self._router.each(names, lambda key, i: pack(b"SET", key, buffers[i], *expiry))

    async def touch(self, names: Sequence[str]) -> None:
        verb, *expiry = (b"PEXPIRE", self._ttl) if self._ttl else (b"TOUCH",)
        async with self._turn(self._upkeep):
            await self._router.each(names, lambda key, _: pack(verb, key, *expiry))

    async def delete(self, names: Sequence[str]) -> None:
        async with self._turn(self._upkeep):
            await self._router.each(names, lambda key, _: pack(b"UNLINK", key))

    async def scan(self, cursor: bytes | None) -> tuple[list[tuple[str, int]], bytes | None]:
        async with self._turn(self._upkeep):
            sizes, cursor = await scan(self._pool, self._router, self._settings.prefix, cursor)
            sizes |= await self._sizes([name for name, size in sizes.items() if size is None])
        return [(name, size) for name, size in sizes.items() if size is not None], cursor

    async def close(self) -> None:
        await self._capacity.close()
        await self._router.close()

    async def _exist(self, names: Sequence[str]) -> list[bool]:
        """Unlike `STRLEN`, `TYPE` does not count as a use of a key."""
        kinds = await self._router.each(names, lambda key, _: pack(b"TYPE", key))
        return [kind == b"string" for kind in kinds]

    async def _sizes(self, names: Sequence[str]) -> dict[str, int]:
        """Return the size of each value that exists."""
        present = list(compress(names, await self._exist(names)))
        sizes = await self._router.each(present, lambda key, _: pack(b"STRLEN", key))
        return dict(zip(present, sizes, strict=True))

    @asynccontextmanager
    async def _turn(self, limiter: CallLimiter) -> AsyncIterator[None]:
        """Wait for a turn, and run the block within the timeout.

        Raises:
            OSError: For any failure. If it was redis-py's, that is its `__cause__`.
        """
        try:
            with shortage_as_os_error():
                async with limiter.take():
                    yield
                self._capacity.keep_fresh()
        except TimeoutError:
            timeout = self._settings.timeout
            raise TimeoutError(f"Redis did not answer within {timeout:g} s") from None
        except (exceptions.RedisError, ValueError) as error:  # ValueError: it is not Redis
            reason = self._settings.without_passwords(str(error))
            message = f"Redis failed with {type(error).__name__}: {reason}"
            raise failure(message, error.__context__) from error


def _advice(error: BaseException | None) -> str | None:
    """Return what to add to an error that comes from a mistake, and `None` for any other."""
    if isinstance(error, exceptions.AuthenticationError):
        return _LOGIN_ADVICE
    advice = (text for sign, text in _ADVICE.items() if re.search(sign, str(error)))
    return "" if isinstance(error, _REFUSALS) else next(advice, None)
