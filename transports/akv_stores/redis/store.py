"""The Redis store's calls. Each is one pipeline, packed and parsed in short steps of the loop."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

from redis import exceptions
from redis.asyncio import Connection

from akv.backends import Region
from akv_stores.redis.pool import Pool
from akv_stores.redis.values import receiving

_KEYS = 256  # in one command, which keeps both the loop and the server for under a millisecond
_STEP = 256 << 10  # bytes to pack between two turns of the loop
_REPLIES = 16  # to parse between two turns of the loop
_CONNECTIONS = 4  # for each kind of call, so that none waits for another kind

# One reply for many keys, where plain commands would leave the loop one each to parse.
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

_Command = Sequence[Any]


class RedisStore:
    memory = ("cpu",)
    batch = 65_536

    def __init__(self, pool: Pool, namespace: str, ttl: int | None) -> None:
        self._pool, self._prefix, self._ttl = pool, f"{namespace}:".encode(), ttl
        self._lookups, self._reads, self._writes, self._upkeep = (
            pool.turns(_CONNECTIONS) for _ in range(4)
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
        return await self._pool.run(self._lookups, lambda line: self._ask(line, _EXISTS, names))

    async def read(self, names: Sequence[str], buffers: Sequence[memoryview]) -> list[int | None]:
        async def talk(line: Connection) -> list[int | None]:
            # The range includes its end, so one byte more shows a value that does not fit.
            pairs = zip(names, buffers, strict=True)
            with receiving(line, buffers) as replies:
                await _send(line, (("GETRANGE", self._key(name), 0, len(to)) for name, to in pairs))
                sizes = await replies
            # GETRANGE answers alike for no value and for an empty one.
            unsure = [index for index, size in enumerate(sizes) if size == 0]
            empty = await self._ask(line, _IS_EMPTY, [names[index] for index in unsure])
            for index, exists in zip(unsure, empty, strict=True):
                sizes[index] = 0 if exists else None
            return sizes

        return await self._pool.run(self._reads, talk) if names else []

    async def write(self, names: Sequence[str], buffers: Sequence[memoryview]) -> None:
        expiry = ("PX", self._ttl) if self._ttl else ()

        def commands() -> Iterator[_Command]:
            for name, buffer in zip(names, buffers, strict=True):
                # A copy, because asyncio may keep what it has not sent beyond the call.
                yield "SET", self._key(name), bytes(buffer), *expiry

        await self._pool.run(self._writes, lambda line: _exchange(line, commands()))

    async def touch(self, names: Sequence[str]) -> None:
        def commands() -> Iterator[_Command]:
            for keys in self._keys(names):
                if self._ttl:
                    yield "EVAL", _RENEW, len(keys), *keys, self._ttl
                else:
                    yield "TOUCH", *keys

        await self._pool.run(self._upkeep, lambda line: _exchange(line, commands()))

    async def delete(self, names: Sequence[str]) -> None:
        await self._pool.run(
            self._upkeep,
            lambda line: _exchange(line, (("UNLINK", *keys) for keys in self._keys(names))),
        )

    async def close(self) -> None:
        await self._pool.close()

    async def _ask(self, line: Connection, question: str, names: Sequence[str]) -> list[bool]:
        script, answers = _ASK % question, list[bool]()
        commands = (("EVAL", script, len(keys), *keys) for keys in self._keys(names))
        for _ in range(await _send(line, commands)):
            answers += [digit == ord("1") for digit in await _string(line)]
            await asyncio.sleep(0)
        return answers

    def _key(self, name: str) -> bytes:
        return self._prefix + name.encode()

    def _keys(self, names: Sequence[str]) -> Iterator[list[bytes]]:
        for start in range(0, len(names), _KEYS):
            yield [self._prefix + name.encode() for name in names[start : start + _KEYS]]


async def _send(line: Connection, commands: Iterable[_Command]) -> int:
    """Send without waiting for replies, and return how many are due."""
    pieces: list[bytes] = []
    count = work = 0
    for command in commands:
        packed = line.pack_command(*command)
        pieces += packed
        count += 1
        work += sum(map(len, packed)) + len(command) * _STEP // _KEYS
        if work >= _STEP:
            await line.send_packed_command(pieces)
            await asyncio.sleep(0)
            pieces, work = [], 0
    if pieces:
        await line.send_packed_command(pieces)
    return count


async def _exchange(line: Connection, commands: Iterable[_Command]) -> None:
    async for _ in _paced(await _send(line, commands)):
        await line.read_response()


async def _paced(count: int) -> AsyncIterator[int]:
    """Reading a reply that has arrived already does not give the loop a turn."""
    for index in range(count):
        if index % _REPLIES == _REPLIES - 1:
            await asyncio.sleep(0)
        yield index


async def _string(line: Connection) -> bytes:
    if not isinstance(reply := await line.read_response(), bytes):
        raise exceptions.InvalidResponse(f"expected a string, not {type(reply).__name__}")
    return reply
