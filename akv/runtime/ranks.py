"""The ranks of one engine: starting together, and telling each other things."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import msgspec
import torch
import torch.distributed as dist

from akv.cache.layout import Layout, Span
from akv.cache.scope import Meaning, Scope, geometry_of, meaning_of
from akv.errors import AkvError, ConfigError, PeerLostError
from akv.protocol.messages import Failure, Team
from akv.ticket import MAX_SOURCES, Endpoint, is_count

_T = TypeVar("_T")


class Card(msgspec.Struct):
    """What a rank that has started says of itself."""

    endpoint: str
    scope: Meaning
    transport: str
    geometry: set[str]
    layers: list[int]
    shards: set[tuple[str, int, Span]]  # an axis, its total, and this rank's part

    @classmethod
    def of(cls, endpoint: Endpoint, scope: Scope, transport: str, layout: Layout) -> "Card":
        axes = (axis for buffer in layout.buffers for axis in buffer.axes)
        shards = {(axis.name, axis.total, (axis.first, axis.stop)) for axis in axes}
        meaning = meaning_of(scope, ())
        return cls(str(endpoint), meaning, transport, geometry_of(layout), layout.layers, shards)


class Roster(NamedTuple):
    """The ranks that serve the same requests as this one."""

    team: Team
    members: list[int]  # their numbers in the process group
    endpoints: tuple[str, ...]
    geometry: set[str]

    @classmethod
    def of(cls, cards: dict[int, Card], rank: int) -> "Roster":
        members, endpoints = list(cards), tuple(card.endpoint for card in cards.values())
        name = str(Endpoint.parse(endpoints[0]).incarnation)
        geometry = set().union(*(card.geometry for card in cards.values()))
        layers = sorted(set().union(*(card.layers for card in cards.values())))
        team = Team(name, members.index(rank), len(members), layers)
        return cls(team, members, endpoints, geometry)


class _Arrival(msgspec.Struct):
    replica: int
    card: Card | None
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
        # One thread keeps the calls in order, even if their callers are cancelled.
        self._thread = ThreadPoolExecutor(1, "akv-ranks")

    async def _join(self, own: Card | Exception) -> Roster:
        """Return the roster, or raise the same error on every rank."""
        if isinstance(own, Card):
            arrival = _Arrival(self._replica, own, None)
        else:
            kind, known = (type(own), True) if isinstance(own, AkvError) else (AkvError, False)
            arrival = _Arrival(
                self._replica, None, Failure.of(kind, str(own) if known else repr(own))
            )
        cause = own if isinstance(own, Exception) else None
        arrivals = await self._gather(arrival, _Arrival)
        if error := _failure_among(arrivals):
            raise error from cause
        cards = [arrival.card for arrival in arrivals if arrival.card]
        replicas = [arrival.replica for arrival in arrivals]
        if problems := _disagreements(cards, replicas):
            raise ConfigError("; ".join(problems))
        ours = {rank: card for rank, card in enumerate(cards) if replicas[rank] == self._replica}
        return Roster.of(ours, self._rank)

    async def _gather(self, own: _T, kind: type[_T]) -> list[_T]:
        """Give every rank what each has said."""
        call = self._thread.submit(self._exchange, msgspec.msgpack.encode(own))
        try:
            said = await asyncio.shield(asyncio.wrap_future(call))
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


def _failure_among(arrivals: list[_Arrival]) -> AkvError | None:
    """Name every rank that has failed, in an error of the first one's kind."""
    ranks: dict[Failure, list[str]] = {}
    for rank, arrival in enumerate(arrivals):
        if arrival.failure is not None:
            ranks.setdefault(arrival.failure, []).append(f"rank {rank}")
    said = "; ".join(f"{', '.join(some)} did not start: {f.cause}" for f, some in ranks.items())
    return AkvError.from_dict({"error": next(iter(ranks)).kind, "message": said}) if ranks else None


def _disagreements(cards: Sequence[Card], replicas: list[int]) -> list[str]:
    first, *others = (card.scope | {"transport": card.transport} for card in cards)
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
        gaps = _gaps(set().union(*(cards[rank].shards for rank in ranks)))
        problems += (f"none of the ranks {ranks} has {gap}: see shards=" for gap in gaps)
    return problems


def _gaps(shards: set[tuple[str, int, Span]]) -> list[str]:
    """Ranks that all claim the first heads would be given those, and never know."""
    reach: dict[tuple[str, int], int] = {}
    for name, total, (first, stop) in sorted(shards):
        if first <= reach.setdefault((name, total), 0):
            reach[name, total] = max(reach[name, total], stop)
    return [f"{name} {end} of {total}" for (name, total), end in reach.items() if end < total]
