"""How many values the servers can keep without evicting the first of them for the last."""

import asyncio
import re
import sys
from contextlib import suppress
from functools import partial

from redis import exceptions

from akv_stores.redis.pool import ConnectionPool
from akv_stores.redis.refresher import Refresher
from akv_stores.redis.router import CommandRouter, together
from akv_stores.redis.settings import RedisSettings, ServerAddress
from akv_stores.redis.topology import fields_of

# To evict, a server samples five keys and keeps a pool of the oldest that it has seen. That pool
# runs out of old keys when new ones pass about three quarters.
_SAFE_SHARE = 2 / 3
# Values on their way in or out count towards `maxmemory` as well. They are at most the slots of an
# engine's ranks, and at most the prompt itself, which then gets two fifths of the memory.
_IN_TRANSIT_BYTES, _IN_TRANSIT_SHARE = 256 << 20, 2 / 5
_STRING_BYTES = 16  # beside a string's text
_KEY_BYTES = 128  # for a key's object, its expiry and its places in the tables
_IDLE_BYTES = 1 << 20  # what an empty server uses, if it will not say
_FIELD = re.compile(rb"^(maxmemory|used_memory_startup):([0-9]+)\r?$", re.MULTILINE)


class ServerCapacity:
    """Learns each shard's `maxmemory` where it may, and keeps that fresh while calls are made."""

    def __init__(self, settings: RedisSettings, pool: ConnectionPool, router: CommandRouter):
        self._settings, self._pool, self._router = settings, pool, router
        self._refresher = Refresher(self._measure, settings.timeout)
        self._bytes = settings.max_bytes

    def of(self, size: int) -> int:
        if self._bytes is None:
            return sys.maxsize
        cost = _allocated(size) + _allocated(len(self._settings.prefix) + 66) + _KEY_BYTES
        in_transit = min(_IN_TRANSIT_BYTES, self._bytes * _IN_TRANSIT_SHARE)
        return int((self._bytes - in_transit) * _SAFE_SHARE / cost)

    async def learn(self) -> None:
        if self._settings.max_bytes is None:
            await asyncio.wait([self._refresher.start()], timeout=self._settings.timeout / 4)

    def keep_fresh(self) -> None:
        if self._settings.max_bytes is None:
            self._refresher.start_if_old()

    async def close(self) -> None:
        await self._refresher.stop()

    async def _measure(self) -> None:
        """Keys are spread by slot, so the store is full when its first shard is."""
        shares = (await self._router.topology()).shares(self._settings.prefix)
        rooms = await together([partial(self._room_of, address) for address in shares])
        pairs = zip(rooms, shares.values(), strict=True)
        if known := [(room, share) for room, share in pairs if not isinstance(room, Exception)]:
            limits = (int(room / share) for room, share in known if room is not None)
            self._bytes = min(limits, default=None)

    async def _room_of(self, address: ServerAddress) -> int | None:
        """Return the bytes that a server has for keys, or `None` if it has no limit."""

        async def ask(*command: bytes) -> object:
            return await self._pool.use(address, lambda each: each.ask(*command))

        fields: dict[bytes, bytes] = {}
        with suppress(exceptions.RedisError):
            if isinstance(info := await ask(b"INFO", b"memory"), bytes):
                fields = dict(_FIELD.findall(info))
        if b"maxmemory" not in fields:
            fields |= fields_of(await ask(b"CONFIG", b"GET", b"maxmemory"))
        limit, idle = int(fields[b"maxmemory"]), fields.get(b"used_memory_startup", _IDLE_BYTES)
        return max(limit - int(idle), 0) if limit else None


def _allocated(size: int) -> int:
    """jemalloc has four sizes for each doubling, so 64 KiB and a header take 80 KiB."""
    size += _STRING_BYTES
    step = max(16, 1 << ((size - 1).bit_length() - 3))
    return -(-size // step) * step
