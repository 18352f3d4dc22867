"""Listing a store's keys, one shard after another."""

import re
from typing import Any, NamedTuple

from redis import exceptions

from akv_stores.redis.connection import ErrorReply, RedisConnection, checked, pack
from akv_stores.redis.pool import ConnectionPool
from akv_stores.redis.router import CommandRouter
from akv_stores.redis.topology import Topology

_NAME_DIGITS = 66
_COUNT = b"512"  # about how many keys a server looks at for one batch


class _Cursor(NamedTuple):
    layout: int  # a hash of the slots' owners, as a server's cursor means nothing to another
    shard: int
    position: int  # that server's own cursor


async def scan(
    pool: ConnectionPool, router: CommandRouter, prefix: bytes, cursor: bytes | None
) -> tuple[dict[str, int | None], bytes | None]:
    """Return a batch of names, each with its size if that is certain, and the next cursor."""
    topology = await router.topology(fresh=cursor is None)
    if topology.partial:
        raise PermissionError("listing a cluster needs the command CLUSTER SLOTS (+cluster|slots)")
    at = _Cursor(*map(int, cursor.split())) if cursor else _Cursor(_layout(topology), 0, 0)
    _require_same(at, topology)
    shards = sorted(set(topology.owners))
    pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", prefix) + b"[0-9a-f]" * _NAME_DIGITS
    position, sizes = await pool.use(
        shards[at.shard], lambda connection: _scan_server(connection, pattern, at.position)
    )
    if (shard := at.shard + (position == 0)) < len(shards):
        return sizes, b"%d %d %d" % (at.layout, shard, position)
    _require_same(at, await router.topology(fresh=True))
    return sizes, None


def _layout(topology: Topology) -> int:
    return hash(tuple(topology.owners))


def _require_same(cursor: _Cursor, topology: Topology) -> None:
    if cursor.layout != _layout(topology):
        raise OSError("Redis moved its keys to other servers during the scan: start it again")


async def _scan_server(
    connection: RedisConnection, pattern: bytes, position: int
) -> tuple[int, dict[str, int | None]]:
    command = pack(b"SCAN", b"%d" % position, b"MATCH", pattern, b"COUNT", _COUNT)
    [reply] = await connection.exchange([command])
    if isinstance(reply, ErrorReply) and reply.code in (b"NOPERM", b"ERR"):
        raise PermissionError(f"listing needs the command SCAN (+scan): {reply.exception()}")
    match checked(reply):
        case [bytes(following), list(keys)] if all(type(key) is bytes for key in keys):
            sizes = await _sizes(connection, keys) if keys else []
            return int(following), {
                key[-_NAME_DIGITS:].decode(): size if isinstance(size, int) and size else None
                for key, size in zip(keys, sizes, strict=True)
            }
    raise exceptions.InvalidResponse("the reply to SCAN is malformed")


async def _sizes(connection: RedisConnection, keys: list[bytes]) -> list[Any]:
    """`STRLEN` counts as a use of a key, except under `NO-TOUCH`, which came with Redis 7.2."""
    on, off = (pack(b"CLIENT", b"NO-TOUCH", state) for state in (b"ON", b"OFF"))
    return (await connection.exchange([on, *(pack(b"STRLEN", key) for key in keys), off]))[1:-1]
