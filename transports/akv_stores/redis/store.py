"""The Redis store's calls. Each is one pipeline, packed and parsed in short steps of the loop."""

import asyncio
import re
from collections.abc import Iterator, Sequence

from redis import exceptions

from akv.backends import Region
from akv_stores.limiter import CallLimiter
from akv_stores.redis.connection import Command, RedisConnection
from akv_stores.redis.pool import ConnectionPool

_KEYS = 256  # in one command, so that it occupies the loop or the server for under a millisecond
_CONNECTIONS = 4  # for each kind of call, so that none waits for another kind

# A script gives one reply for many keys. With plain commands, the loop would parse one for each.
_ASK = """
local answers = {}
for i, key in ipairs(KEYS) do answers[i] = (%s) and '1' or '0' end
return table.concat(answers)
"""
_EXISTS = "redis.call('TYPE', key).ok == 'string'"  # unlike STRLEN, TYPE does not count as a use
_IS_EMPTY = f"{_EXISTS} and redis.call('STRLEN', key) == 0"
_RENEW = "for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, ARGV[1]) end"

_REFUSALS = exceptions.AuthenticationError, exceptions.NoPermissionError
_CLUSTER = exceptions.AskError, exceptions.ClusterCrossSlotError, exceptions.ClusterDownError


class RedisStore:
    memory = ("cpu",)
    batch = 65_536

    def __init__(self, pool: ConnectionPool, namespace: str, ttl: int | None) -> None:
        self._pool, self._prefix, self._ttl = pool, f"{namespace}:".encode(), ttl
        self._lookups, self._reads, self._writes, self._upkeep = (
            CallLimiter(_CONNECTIONS, pool.timeout) for _ in range(4)
        )

    async def start(self, regions: list[Region]) -> None:
        await self._pool.load_certificates()
        try:
            await self.has(["0" * 66, "1" * 66])
        except OSError as error:
            if isinstance(error.__cause__, _CLUSTER) or "cluster mode" in str(error):
                raise ValueError("the server is in cluster mode, which is not supported") from None
            if isinstance(error.__cause__, _REFUSALS) or "DB index" in str(error):
                raise ValueError(f"the server refuses the store's URL. {error}") from None

    async def has(self, names: Sequence[str]) -> list[bool]:
        return await self._pool.run(self._lookups, lambda each: self._ask(each, _EXISTS, names))

    async def read(self, names: Sequence[str], buffers: Sequence[memoryview]) -> list[int | None]:
        async def talk(connection: RedisConnection) -> list[int | None]:
            # The range includes its end, so one byte more shows a value that does not fit.
            pairs = zip(names, buffers, strict=True)
            commands = (("GETRANGE", self._key(name), 0, len(to)) for name, to in pairs)
            sizes = await connection.exchange(commands, buffers)
            # GETRANGE answers alike for no value and for an empty one.
            unsure = [index for index, size in enumerate(sizes) if size == 0]
            empty = await self._ask(connection, _IS_EMPTY, [names[index] for index in unsure])
            for index, exists in zip(unsure, empty, strict=True):
                sizes[index] = 0 if exists else None
            return sizes

        return await self._pool.run(self._reads, talk) if names else []

    async def write(self, names: Sequence[str], buffers: Sequence[memoryview]) -> None:
        expiry = ("PX", self._ttl) if self._ttl else ()

        def commands() -> Iterator[Command]:
            for name, buffer in zip(names, buffers, strict=True):
                # A copy, because asyncio may keep what it has not sent beyond the call.
                yield "SET", self._key(name), bytes(buffer), *expiry

        await self._pool.run(self._writes, lambda each: each.exchange(commands()))

    async def touch(self, names: Sequence[str]) -> None:
        def commands() -> Iterator[Command]:
            for keys in self._keys(names):
                if self._ttl:
                    yield "EVAL", _RENEW, len(keys), *keys, self._ttl
                else:
                    yield "TOUCH", *keys

        await self._pool.run(self._upkeep, lambda each: each.exchange(commands()))

    async def delete(self, names: Sequence[str]) -> None:
        await self._pool.run(
            self._upkeep,
            lambda each: each.exchange(("UNLINK", *keys) for keys in self._keys(names)),
        )

    async def scan(self, cursor: bytes | None) -> tuple[list[tuple[str, int]], bytes | None]:
        pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", self._prefix) + b"[0-9a-f]" * 66

        async def talk(connection: RedisConnection) -> tuple[list[tuple[str, int]], bytes | None]:
            command = "SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000, "TYPE", "string"
            [(following, keys)] = await connection.exchange([command])
            sizes = await connection.exchange(("STRLEN", key) for key in keys)
            batch = [(key[-66:].decode(), size) for key, size in zip(keys, sizes, strict=True)]
            return batch, None if following == b"0" else following

        return await self._pool.run(self._upkeep, talk)

    async def close(self) -> None:
        await self._pool.close()

    async def _ask(
        self, connection: RedisConnection, condition: str, names: Sequence[str]
    ) -> list[bool]:
        """Have the server evaluate a Lua condition for the key of each name."""
        script, answers = _ASK % condition, list[bool]()
        commands = (("EVAL", script, len(keys), *keys) for keys in self._keys(names))
        for reply in await connection.exchange(commands):
            if not isinstance(reply, bytes):
                raise exceptions.InvalidResponse(f"expected a string, not {type(reply).__name__}")
            answers += [digit == ord("1") for digit in reply]
            await asyncio.sleep(0)
        return answers

    def _key(self, name: str) -> bytes:
        return self._prefix + name.encode()

    def _keys(self, names: Sequence[str]) -> Iterator[list[bytes]]:
        for start in range(0, len(names), _KEYS):
            yield [self._prefix + name.encode() for name in names[start : start + _KEYS]]
