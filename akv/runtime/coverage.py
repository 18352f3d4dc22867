"""Checking that the ranks of a replica have each buffer whole between them.

A rank that is wrong about its part would be given another's bytes, and never know.
"""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from akv.cache.cache import Cache
from akv.cache.layout import Buffer
from akv.planning.route import summarise


class Part(Struct, array_like=True):
    buffer: Buffer
    declared: bool  # with `shards=`


def parts_of(cache: Cache) -> list[Part]:
    pairs = zip(cache._layout.buffers, cache._views, strict=True)
    return [Part(buffer, view.shards is not None) for buffer, view in pairs]


def flaws(ranks: Mapping[int, list[Part]]) -> list[str]:
    holders: dict[tuple[int, str], dict[int, Part]] = {}
    for rank, parts in ranks.items():
        for part in parts:
            holders.setdefault(part.buffer.key, {})[rank] = part
    return summarise(
        (next(iter(parts.values())).buffer, flaw)
        for parts in holders.values()
        for flaw in _flaws(parts)
    )


def _flaws(parts: dict[int, Part]) -> Iterator[str]:
    if len(parts) > 1 and not all(part.declared for part in parts.values()):
        yield f"the ranks {list(parts)} must each give shards=, which is {{}} for a whole replica"
    reach: dict[tuple[str, int], int] = {}
    axes = (axis for part in parts.values() for axis in part.buffer.axes)
    for axis in sorted(axes, key=lambda axis: axis.first):
        if axis.first <= (end := reach.setdefault((axis.name, axis.total), 0)):
            reach[axis.name, axis.total] = max(end, axis.stop)
    for (name, total), end in reach.items():
        if end < total:
            yield f"none of the ranks {list(parts)} has {name} {end} of {total}: see shards="
