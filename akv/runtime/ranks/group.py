"""The ranks of one engine: starting together, and telling each other things."""

import asyncio
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import NamedTuple, TypeVar

import msgspec
import torch
import torch.distributed as dist

from akv.cache.layout import Span
from akv.cache.scope import Meaning, geometry_of, meaning_of
from akv.copy.executor import DaemonExecutor
from akv.errors import AkvError, ClosedError, ConfigError, PeerLostError
from akv.prefix.catalog import EntryFamily
from akv.protocol.messages import Failure, Replica
from akv.runtime.configuration import Configuration
from akv.runtime.ranks.coverage import RankBuffer, buffers_of, flaws
from akv.ticket import MAX_SOURCES, Endpoint, is_count

_T = TypeVar("_T")


class RankInfo(msgspec.Struct):
    """What a rank that has started says of itself."""

    endpoint: str
    scope: Meaning
    transport: str
    geometry: set[str]
    parts: list[RankBuffer]
    stores: int
    slices: list[tuple[EntryFamily, Span]]

    @classmethod
    def of(cls, endpoint: Endpoint, config: Configuration) -> "RankInfo":
        return cls(
            str(endpoint),
            meaning_of(config.scope, ()),
            config.transport_name,
            geometry_of(config.cache.layout),
            buffers_of(config.cache),
            len(config.tiers),
            [(each.family, (each.slices.start, each.slices.stop)) for each in config.slices],
        )


class ReplicaRanks(NamedTuple):
    """The ranks that serve the same requests as this one."""

    replica: Replica
    members: list[int]  # their numbers in the process group
    endpoints: tuple[str, ...]
    geometry: set[str]
    slices: list[dict[EntryFamily, Span]]  # that each has

    @property
    def families(self) -> list[EntryFamily]:
        return list({family: None for own in self.slices for family in own})

    def replicas(self, family: EntryFamily, number: int) -> tuple[int, int]:
        """This rank's place among those that have one slice, and how many they are."""
        having = [
            rank
            for rank, own in enumerate(self.slices)
            if number in range(*own.get(family, (0, 0)))
        ]
        return having.index(self.replica.rank), len(having)

    @classmethod
    def of(cls, infos: dict[int, RankInfo], rank: int) -> "ReplicaRanks":
        members, endpoints = list(infos), tuple(info.endpoint for info in infos.values())
        name = str(Endpoint.parse(endpoints[0]).incarnation)
        geometry = set().union(*(info.geometry for info in infos.values()))
        buffers = sorted({part.buffer.key for info in infos.values() for part in info.parts})
        replica = Replica(name, members.index(rank), len(members), buffers)
        return cls(replica, members, endpoints, geometry, [dict(c.slices) for c in infos.values()])


class _StartReport(msgspec.Struct):
    replica: int
    info: RankInfo | None
    failure: Failure | None


class Ranks:
    """The processes of one engine, each of which runs a `Runtime` with its own part of the cache.

    Their runtimes start together or not at all. To a sender they are one receiver.

    Args:
        group: A process group that carries host tensors, such as one from
            `new_group(backend="gloo")`. akv calls it from a thread, so nothing else may use it
            meanwhile. Its timeout bounds every wait for another rank. The default is the world.
        replica: Under attention-data parallelism, which replica this rank is of. Ranks with one
            number serve the same requests, and have the whole cache between them.

    Raises:
        ConfigError: This process is not in such a group.
    """

    def __init__(self, group: "dist.ProcessGroup | None" = None, *, replica: int = 0) -> None:
        if not dist.is_initialized():
            raise ConfigError("call torch.distributed.init_process_group before akv.Ranks")
        if not isinstance(group, dist.ProcessGroup | None):
            raise ConfigError(f"expected a process group that has this process, not {group!r}")
        if "cpu:" not in (backends := dist.get_backend_config(group)):
            raise ConfigError(f"the group must carry host tensors, as gloo does: it has {backends}")
        if not is_count(replica):
            raise ConfigError(f"replica must be an integer of at least 0, not {replica!r}")
        self._group, self._replica = group, int(replica)
        self._rank, self._size = dist.get_rank(group), dist.get_world_size(group)
        # One thread makes every call in turn. It stays, since a rank that could not start another
        # would miss a turn. It is a daemon, or a process could not exit before the group's timeout.
        self._thread = DaemonExecutor(1, "akv-ranks")
        weakref.finalize(self, self._thread.shutdown)

    async def _join(self, own: RankInfo | Exception) -> ReplicaRanks:
        """Return the roster, or raise the same error on every rank."""
        if isinstance(own, RankInfo):
            arrival = _StartReport(self._replica, own, None)
        else:
            kind, known = (type(own), True) if isinstance(own, AkvError) else (AkvError, False)
            arrival = _StartReport(
                self._replica, None, Failure.of(kind, str(own) if known else repr(own))
            )
        cause = own if isinstance(own, Exception) else None
        arrivals = await self._gather(arrival, _StartReport, binding=True)
        if error := _failure_among(arrivals):
            raise error from cause
        infos = [arrival.info for arrival in arrivals if arrival.info]
        replicas = [arrival.replica for arrival in arrivals]
        if problems := _disagreements(infos, replicas):
            raise ConfigError("; ".join(problems))
        ours = {rank: info for rank, info in enumerate(infos) if replicas[rank] == self._replica}
        return ReplicaRanks.of(ours, self._rank)

    async def _gather(self, own: _T, kind: type[_T], *, binding: bool = False) -> list[_T]:
        """Give every rank what each has said. With `binding`, fail if one has stopped waiting."""
        data, call = msgspec.msgpack.encode(own), Future[list[bytes]]()

        def run() -> None:
            with suppress(InvalidStateError):
                try:
                    said = self._exchange(data)
                    if binding and b"-" in (here := self._exchange(b"-" if call.done() else b"+")):
                        raise ClosedError(
                            f"rank {here.index(b'-')} did not start: it was cancelled"
                        )
                    call.set_result(said)
                except Exception as error:
                    call.set_exception(error)

        self._thread.submit(run)  # a call whose caller is cancelled still has its turn
        try:
            said = await asyncio.wrap_future(call)
        except RuntimeError as error:
            raise PeerLostError(f"a rank of this engine has gone, or is late: {error}") from error
        return [msgspec.msgpack.decode(data, type=kind) for data in said]

    def _exchange(self, data: bytes) -> list[bytes]:
        """`all_gather_object` would do, but it unpickles what comes from the network."""
        sizes = [int(size) for size in self._all_gather(torch.tensor([len(data)], device="cpu"))]
        padded = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8)
        parts = zip(self._all_gather(padded), sizes, strict=True)
        return [part[:size].numpy().tobytes() for part, size in parts]

    def _all_gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(own) for _ in range(self._size)]
        dist.all_gather(parts, own, self._group)
        return parts


def _failure_among(arrivals: list[_StartReport]) -> AkvError | None:
    """Name every rank that has failed, in an error of the first one's kind."""
    ranks: dict[Failure, list[str]] = {}
    for rank, arrival in enumerate(arrivals):
        if arrival.failure is not None:
            ranks.setdefault(arrival.failure, []).append(f"rank {rank}")
    said = "; ".join(f"{', '.join(some)} did not start: {f.cause}" for f, some in ranks.items())
    return AkvError.from_dict({"error": next(iter(ranks)).kind, "message": said}) if ranks else None


def _disagreements(infos: Sequence[RankInfo], replicas: list[int]) -> list[str]:
    first, *others = (
        info.scope | {"transport": info.transport, "store count": str(info.stores)}
        for info in infos
    )
    problems = [
        f"rank {rank} has the {name} {own.get(name)}, and rank 0 has {first.get(name)}"
        for rank, own in enumerate(others, 1)
        for name in sorted(own.keys() | first.keys())
        if own.get(name) != first.get(name)
    ]
    for replica in sorted(set(replicas)):
        ranks = [rank for rank, own in enumerate(replicas) if own == replica]
        if len(ranks) > MAX_SOURCES:
            problems.append(f"replica {replica} has more than {MAX_SOURCES} ranks")
        problems += flaws({rank: infos[rank].parts for rank in ranks})
    return problems
