"""Checking that the ranks of a replica have each buffer whole between them.

A rank that is wrong about its part would be given another's bytes, and never know.
"""

from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from akv.cache.internals import CacheInternals
from akv.cache.layout import Buffer, Span, TokenShard
from akv.planning.peer_plan import summarise


class RankBuffer(Struct, array_like=True):
    buffer: Buffer
    declared: bool  # with `shards=`


def buffers_of(cache: CacheInternals) -> list[RankBuffer]:
    pairs = zip(cache.layout.buffers, cache.views, strict=True)
    return [RankBuffer(buffer, view.shards is not None) for buffer, view in pairs]


def flaws(ranks: Mapping[int, list[RankBuffer]]) -> list[str]:
    holders: dict[tuple[int, str], dict[int, RankBuffer]] = {}
    for rank, parts in ranks.items():
        for part in parts:
            holders.setdefault(part.buffer.key, {})[rank] = part
    return summarise(
        (next(iter(parts.values())).buffer, flaw)
        for parts in holders.values()
        for flaw in _flaws(parts)
    )


def _flaws(parts: dict[int, RankBuffer]) -> Iterator[str]:
    if len(parts) > 1 and not all(part.declared for part in parts.values()):
        yield f"the ranks {list(parts)} must each give shards=, which is {{}} for a whole replica"
    runs: dict[int, list[Span]] = {}  # of tokens, by their total
    sharing: dict[TokenShard, dict[int, Buffer]] = {}
    for rank, part in parts.items():
        shard, size = part.buffer.shard, part.buffer.tokens_per_row
        run = shard.first * size, (shard.first + shard.run) * size
        runs.setdefault(shard.total * size, []).append(run)
        sharing.setdefault(shard, {})[rank] = part.buffer
    for total, spans in runs.items():
        if (end := _reach(spans)) < total:
            yield f"none of the ranks {list(parts)} has token {end} of every {total}: see shards="
    for buffers in sharing.values():  # the ranks that have the same tokens need all of the rest
        held: dict[tuple[str, int], list[Span]] = {}
        for axis in (axis for buffer in buffers.values() for axis in buffer.axes):
            held.setdefault((axis.name, axis.total), []).append((axis.first, axis.stop))
        ranks = f"{list(buffers)}{', which have the same tokens,' if len(sharing) > 1 else ''}"
        for (name, total), spans in held.items():
            if (end := _reach(spans)) < total:
                yield f"none of the ranks {ranks} has {name} {end} of {total}: see shards="


def _reach(spans: Iterable[Span]) -> int:
    """Return the first index that is in none of them."""
    end = 0
    for first, stop in sorted(spans):
        if first <= end:
            end = max(end, stop)
    return end
