"""Finding out whether a store's URL names a server, a cluster or a sentinel, and asking it."""

import asyncio
import random
from contextlib import suppress

from redis import exceptions

from akv_stores.redis.connection import ErrorReply, RedisConnection, checked, pack
from akv_stores.redis.pool import ConnectionPool
from akv_stores.redis.settings import RedisLogin, RedisSettings, ServerAddress
from akv_stores.redis.topology import Topology, fields_of

PROBES = [f"{number:066x}" for number in range(64)]
"""Names to look up in order to try the servers. They fall into many of a cluster's slots."""

_LONGEST_HEAD_START = 0.25  # seconds for which one guide is asked alone
_REFUSED = exceptions.AuthenticationError, exceptions.ResponseError


class SettingsMismatchError(exceptions.RedisError):
    """The store's URL or options do not fit the servers. The message says what to give."""


class ServerFinder:
    def __init__(self, settings: RedisSettings, pool: ConnectionPool) -> None:
        self._settings, self._pool = settings, pool
        self._master = settings.master.encode() if settings.master else None

    async def find(self, last: Topology | None) -> Topology:
        """Return the first description that a seed, or a guide of the `last` one, gives.

        Each has a short head start on the next, so a frozen one costs little. The guides are asked
        in a random order, so one that has been cut off from the others is not believed for long.
        """
        known = list(last.guides if last else ())
        random.shuffle(known)
        waiting = list(dict.fromkeys([*known[:2], *self._settings.seeds, *known]))
        head_start = min(self._settings.timeout / 20, _LONGEST_HEAD_START)
        tasks: list[asyncio.Task[Topology]] = []
        try:
            while waiting or not all(task.done() for task in tasks):
                if waiting:
                    tasks.append(asyncio.create_task(self._ask_member(waiting.pop(0), last)))
                await asyncio.wait(
                    [task for task in tasks if not task.done()],
                    timeout=head_start if waiting else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                for task in tasks:
                    if task.done() and not task.exception():
                        return task.result()
            # A server that answered has more to say than one that is down.
            return min(tasks, key=lambda task: _is_down(task.exception())).result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _ask_member(self, address: ServerAddress, last: Topology | None) -> Topology:
        """Believe a guide only if it is still one of ours, since its address may be reused."""
        found = await self._ask(address)
        if last and address not in self._settings.seeds and not found.members & last.members:
            raise exceptions.ConnectionError(f"{address} is no longer one of the store's servers")
        return found

    async def _ask(self, address: ServerAddress) -> Topology:
        if self._master or self._settings.sentinel_login:
            return await self._ask_sentinel(address)
        try:
            return await self._ask_server(address)
        except _REFUSED as refusal:  # a sentinel knows no keys, and may have another login
            with suppress(*_REFUSED):
                return await self._ask_sentinel(address)
            raise refusal from None

    async def _ask_server(self, address: ServerAddress) -> Topology:
        keys = [self._settings.prefix + name.encode() for name in PROBES]
        replies = await self._pool.use(
            address, lambda each: each.exchange(pack(b"TYPE", key) for key in keys)
        )
        errors = {reply.code: reply for reply in replies if isinstance(reply, ErrorReply)}
        for code in errors.keys() - {b"MOVED", b"ASK", b"CLUSTERDOWN"}:
            checked(errors[code])
        try:
            slots = await self._pool.use(address, lambda each: each.ask(b"CLUSTER", b"SLOTS"))
        except (exceptions.ResponseError, exceptions.ConnectionError):  # some proxies hang up
            slots = None
        if not slots and errors.keys() == {b"CLUSTERDOWN"}:  # it has left, or has yet to join
            checked(errors[b"CLUSTERDOWN"])
        return Topology.of_cluster(slots, address) or Topology([address], partial=bool(errors))

    async def _ask_sentinel(self, address: ServerAddress) -> Topology:
        """Without a login of their own, sentinels have either none or that of their servers."""
        theirs, ours = self._settings.sentinel_login, self._settings.login
        if theirs is None and (ours.username or ours.password):
            with suppress(exceptions.AuthenticationError, exceptions.NoPermissionError):
                return await self._ask_sentinel_as(address, RedisLogin())
        login = theirs or RedisLogin(ours.username, ours.password)
        return await self._ask_sentinel_as(address, login)

    async def _ask_sentinel_as(self, address: ServerAddress, login: RedisLogin) -> Topology:
        connection = await self._pool.connect(address, login)
        try:
            name = self._master or await self._only_master(connection)
            match await connection.ask(b"SENTINEL", b"GET-MASTER-ADDR-BY-NAME", name):
                case [bytes(host), bytes(port)]:
                    topology = Topology([ServerAddress(host.decode(), int(port))], [address])
                case _:
                    raise _wrong_master(await _masters(connection))
            self._master = name  # so that it stays the same if the sentinels get another
            with suppress(exceptions.ResponseError):
                for each in await _records(connection, b"SENTINELS", name):
                    if {b"ip", b"port"} <= each.keys() and b"s_down" not in each.get(b"flags", b""):
                        topology.guides.append(
                            ServerAddress(each[b"ip"].decode(), int(each[b"port"]))
                        )
                        topology.members.add(each.get(b"runid", b""))
                topology.members.add(await connection.ask(b"SENTINEL", b"MYID"))
            return topology
        finally:
            connection.abort()

    async def _only_master(self, connection: RedisConnection) -> bytes:
        if len(names := await _masters(connection)) != 1:
            raise _wrong_master(names)
        return names[0]


async def _masters(connection: RedisConnection) -> list[bytes]:
    return [each.get(b"name", b"") for each in await _records(connection, b"MASTERS")]


async def _records(connection: RedisConnection, *arguments: bytes) -> list[dict[bytes, bytes]]:
    if not isinstance(reply := await connection.ask(b"SENTINEL", *arguments), list):
        raise exceptions.InvalidResponse("the sentinel's list is malformed")
    return [fields_of(each) for each in reply]


def _wrong_master(names: list[bytes]) -> SettingsMismatchError:
    if not names:
        return SettingsMismatchError("it is a sentinel that watches no server")
    choices = ", ".join(repr(name.decode(errors="replace")) for name in sorted(names))
    return SettingsMismatchError(f"it is a sentinel: add ?master=NAME, with one of {choices}")


def _is_down(error: BaseException | None) -> bool:
    return type(error) is exceptions.ConnectionError
