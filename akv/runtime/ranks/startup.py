"""Starting the ranks of one engine together, and checking that they fit each other."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from akv.cache.layout import Span
from akv.cache.scope import Meaning, geometry_of, meaning_of
from akv.errors import AkvError, ConfigError
from akv.prefix.catalog import EntryFamily, families_of
from akv.prefix.lookahead import lookahead_of
from akv.protocol.messages import Failure, Replica
from akv.runtime.configuration import Configuration
from akv.runtime.ranks.coverage import RankBuffer, buffers_of, flaws
from akv.runtime.ranks.group import RankExchange
from akv.ticket import MAX_SOURCES, Endpoint


class RankInfo(msgspec.Struct):
    """What a rank tells the others about itself once it has started."""

    endpoint: str
    scope: Meaning
    transport: str
    geometry: set[str]
    parts: list[RankBuffer]
    stores: int
    lookahead: int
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
            lookahead_of(config.cache, config.scope),
            [(each.family, (each.slices.start, each.slices.stop)) for each in config.slices]
            or [(family, (0, 1)) for family in families_of(config.cache.layout)],
        )


class ReplicaRanks(NamedTuple):
    """The ranks that serve the same requests as this one."""

    replica: Replica
    members: list[int]  # their numbers in the process group
    endpoints: tuple[str, ...]
    geometry: set[str]
    slices: list[dict[EntryFamily, Span]]  # that each has
    lookahead: int  # the greatest, since only the last stage of a pipeline has the drafter

    @property
    def families(self) -> list[EntryFamily]:
        return list({family: None for own in self.slices for family in own})

    def replicas(self, family: EntryFamily, number: int) -> tuple[int, int]:
        """Return this rank's index among the ranks that have one slice, and how many they are."""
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
        slices = [dict(info.slices) for info in infos.values()]
        lookahead = max(info.lookahead for info in infos.values())
        return cls(replica, members, endpoints, geometry, slices, lookahead)


class _StartReport(msgspec.Struct):
    replica: int
    info: RankInfo | None
    failure: Failure | None


async def start_together(exchange: RankExchange, own: RankInfo | Exception) -> ReplicaRanks:
    """Tell the other ranks how this one's start went. If any failed, all raise the same error."""
    if isinstance(own, RankInfo):
        report = _StartReport(exchange.replica, own, None)
    else:
        kind, known = (type(own), True) if isinstance(own, AkvError) else (AkvError, False)
        report = _StartReport(
            exchange.replica, None, Failure.of(kind, str(own) if known else repr(own))
        )
    cause = own if isinstance(own, Exception) else None
    reports = await exchange.gather(report, _StartReport, binding=True)
    if error := _failure_among(reports):
        raise error from cause
    infos = [report.info for report in reports if report.info]
    replicas = [report.replica for report in reports]
    if problems := _disagreements(infos, replicas):
        raise ConfigError("; ".join(problems))
    ours = {rank: info for rank, info in enumerate(infos) if replicas[rank] == exchange.replica}
    return ReplicaRanks.of(ours, exchange.rank)


def _failure_among(reports: list[_StartReport]) -> AkvError | None:
    """Name every rank that has failed, in an error of the first one's kind."""
    ranks: dict[Failure, list[str]] = {}
    for rank, report in enumerate(reports):
        if report.failure is not None:
            ranks.setdefault(report.failure, []).append(f"rank {rank}")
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
