"""Sending each command to the server that has its key, and following keys and servers that move."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from redis import exceptions

from akv.backends.shortages import shortage_of
from akv_stores.redis.connection import ErrorReply, RedisConnection, checked, pack
from akv_stores.redis.discovery import ServerFinder
from akv_stores.redis.pool import ConnectionPool
from akv_stores.redis.refresher import Refresher
from akv_stores.redis.settings import RedisSettings, ServerAddress
from akv_stores.redis.topology import Topology, redirected_to

T = TypeVar("T")

_AT_ONCE = 512  # keys that are routed in one turn of the loop
_PAUSES = 0, 0, 0, 0.01, 0.05, 0.25  # before each round, as two nodes may briefly name each other
_NOT_PRIMARY = b"READONLY", b"MASTERDOWN"
_ASKING = pack(b"ASKING")


class _Destination(NamedTuple):
    address: ServerAddress
    asking: bool = False  # the key's slot is on its way to that server


_Plan = dict[_Destination, Sequence[int]]


@dataclass
class _KeyCommands:
    """One command for each of some keys. `command` packs it from the key and its index."""

    prefix: bytes
    names: Sequence[str]
    command: Callable[[bytes, int], bytes]
    buffers: Sequence[memoryview]
    replies: list[Any] = field(default_factory=list)

    def key(self, index: int) -> bytes:
        return self.prefix + self.names[index].encode()


class CommandRouter:
    """Every command has one key, so neither a cluster nor a proxy can refuse it as cross-slot."""

    def __init__(self, settings: RedisSettings, pool: ConnectionPool) -> None:
        self._settings, self._pool = settings, pool
        self._finder = ServerFinder(settings, pool)
        self._refresher = Refresher(self._find, settings.timeout)
        self._topology: Topology | None = None
        self._in_doubt = False  # a call has failed since the servers were last looked for

    async def topology(self, *, fresh: bool = False) -> Topology:
        """Return where the keys are. That is asked for first if it is unknown or in doubt."""
        if self._topology is None or fresh:
            if error := await asyncio.shield(self._refresher.start()):
                raise error
        elif self._in_doubt:  # the server may be well though its sentinels are not
            await asyncio.wait([self._refresher.start()], timeout=self._settings.timeout / 4)
        else:
            self._refresher.start_if_old()
        assert self._topology is not None
        return self._topology

    async def each(
        self,
        names: Sequence[str],
        command: Callable[[bytes, int], bytes],
        buffers: Sequence[memoryview] = (),
    ) -> list[Any]:
        """Send `command(key, index)` for each name, perhaps twice, and return the replies.

        Raises:
            RedisError: A server has failed or refused. Some commands may have taken effect.
        """
        if not names:
            return []
        work = _KeyCommands(self._settings.prefix, names, command, buffers, [None] * len(names))
        try:
            await self._run(work)
        except (exceptions.ClusterDownError, exceptions.ConnectionError, asyncio.CancelledError):
            self._in_doubt = True
            raise
        return work.replies

    async def close(self) -> None:
        await self._refresher.stop()
        self._pool.keep_only((), {})

    async def _find(self) -> None:
        try:
            found = await self._finder.find(self._topology)
        finally:
            self._in_doubt = False
        self._pool.keep_only(set(found.owners), found.hostnames)
        self._topology = found

    async def _run(self, work: _KeyCommands) -> None:
        plan, recovered = await self._plan(work, range(len(work.names))), False
        for pause in _PAUSES:
            if pause:
                await asyncio.sleep(pause)
            sent = list(plan.items())
            outcomes = await together([partial(self._send, work, *each) for each in sent])
            again, lost = defaultdict[_Destination, list[int]](list), list[int]()
            for (destination, indices), outcome in zip(sent, outcomes, strict=True):
                try:
                    await self._redirect(work, destination.address, outcome, again)
                except exceptions.RedisError as error:
                    if recovered or not _may_have_moved(error):
                        raise
                    self._pool.disconnect(destination.address)  # its name may lead elsewhere now
                    lost += indices
                    failure = error
            if lost:
                if await asyncio.shield(self._refresher.start()):
                    raise failure
                for destination, indices in (await self._plan(work, lost)).items():
                    again[destination] += indices
                recovered = True
            if not (plan := dict(again)):
                return
        raise exceptions.ClusterError("the cluster's nodes keep redirecting to each other")

    async def _plan(self, work: _KeyCommands, indices: Sequence[int]) -> _Plan:
        topology = await self.topology()
        if len(topology.owners) == 1:
            return {_Destination(topology.owners[0]): indices}
        owned = defaultdict[ServerAddress, list[int]](list)
        for count, index in enumerate(indices, 1):
            owned[topology.owner(work.key(index))].append(index)
            if not count % _AT_ONCE:
                await asyncio.sleep(0)
        return {_Destination(address): some for address, some in owned.items()}

    async def _send(
        self, work: _KeyCommands, destination: _Destination, indices: Sequence[int]
    ) -> list[int]:
        """Put one server's replies in their places, and return the indices of those that failed."""

        def talk(connection: RedisConnection) -> Awaitable[list[Any]]:
            commands: Iterable[bytes] = (work.command(work.key(each), each) for each in indices)
            buffers: list[Any] = [work.buffers[each] for each in indices] if work.buffers else []
            if destination.asking:
                commands = (each for command in commands for each in (_ASKING, command))
                buffers = [each for buffer in buffers for each in (None, buffer)]
            return connection.exchange(commands, buffers)

        replies, failed = await self._pool.use(destination.address, talk), []
        if destination.asking:
            checked(replies[0])  # a login may lack `ASKING`
            replies = replies[1::2]
        pairs = zip(indices, replies, strict=True)
        for count, (index, reply) in enumerate(pairs, 1):
            work.replies[index] = reply
            if type(reply) is ErrorReply:
                failed.append(index)
            if not count % (8 * _AT_ONCE):
                await asyncio.sleep(0)
        return failed

    async def _redirect(
        self,
        work: _KeyCommands,
        asked: ServerAddress,
        outcome: list[int] | Exception,
        again: defaultdict[_Destination, list[int]],
    ) -> None:
        """Add the commands that a server has redirected to `again`. Raise any other failure."""
        if isinstance(outcome, Exception):
            raise outcome
        topology = self._topology
        assert topology is not None
        for count, index in enumerate(outcome, 1):
            if (reply := work.replies[index]).code in _NOT_PRIMARY:
                raise exceptions.ReadOnlyError(reply.decode(errors="replace"))
            if reply.code not in (b"MOVED", b"ASK"):
                raise reply.exception()
            address = redirected_to(reply, asked)
            again[_Destination(address, asking=reply.code == b"ASK")].append(index)
            if reply.code == b"MOVED":
                topology.move(work.key(index), address)
                if not topology.partial and topology is self._topology:
                    self._refresher.start()  # slots seldom move alone
            if not count % (_AT_ONCE // 4):
                await asyncio.sleep(0)


def _may_have_moved(error: exceptions.RedisError) -> bool:
    gone = isinstance(error, exceptions.ConnectionError | exceptions.ReadOnlyError)
    return gone and not shortage_of(error.__context__)


async def together(calls: Sequence[Callable[[], Awaitable[T]]]) -> list[T | Exception]:
    """Run calls at once, each to its end. When this ends, even by cancellation, so have all."""

    async def outcome(call: Callable[[], Awaitable[T]]) -> T | Exception:
        try:
            return await call()
        except Exception as error:
            return error

    if len(calls) == 1:
        return [await outcome(calls[0])]
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(outcome(call)) for call in calls]
    return [task.result() for task in tasks]
