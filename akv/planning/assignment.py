"""Which source rank writes what, so that each byte of a destination has exactly one writer."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from akv.cache.layout import Buffer, Layout, Span, TokenShard
from akv.planning.group_plan import SOURCE, GroupPlan
from akv.planning.pattern import Box
from akv.planning.peer_plan import PeerPlan, summarise
from akv.planning.units import common_units


class Share(NamedTuple):
    """Consecutive pairs of one group plan, which one source rank is to write."""

    group_plan: GroupPlan
    pairs: Span


class Assignment(NamedTuple):
    """What each source rank writes into one destination rank, or why they cannot fill it."""

    shares: list[list[Share]]  # one list for each source
    obstacles: list[str]  # if there are any, `shares` is empty
    unserved: list[int]  # the destination's groups that the sending engine lacks


class _SourceShard(NamedTuple):
    """The part of a destination buffer that one source has: which elements, of which units."""

    box: Box
    shard: TokenShard


def assign(
    plans: Sequence[PeerPlan],
    destination: Layout,
    rank: int,
    *,
    together: bool = True,
    absent: Collection[int] = (),
) -> Assignment:
    """Share the destination's buffers out among the sources.

    Sources that have the same part of a buffer are replicas. Replicas take equal runs of layers, so
    that all of them carry some of every request. Which replica takes the first run depends on the
    destination's `rank`.

    Args:
        plans: The plan from each source to the destination.
        together: Whether the sources started as the ranks of one engine. Only then are replicas
            known to hold equal bytes.
        absent: The numbers of the destination's buffers that no rank of the sending engine has.
    """
    parts: list[dict[_SourceShard, list[int]]] = [{} for _ in destination.buffers]
    for source, plan in enumerate(plans):
        for group_plan in plan.groups:
            for pair in group_plan.pairs:
                part = _SourceShard(pair.box, group_plan.pagings[SOURCE].shard)
                parts[pair.destination].setdefault(part, []).append(source)
    unserved = _unserved(destination, absent)
    flaws = (
        (buffer, _flaw(together, buffer, parts[number]))
        for number, buffer in enumerate(destination.buffers)
        if not (
            number in absent and (buffer.optional or destination.group_numbers[number] in unserved)
        )
    )
    if obstacles := summarise((buffer, flaw) for buffer, flaw in flaws if flaw):
        return Assignment([], obstacles, [])

    # Each group is shared out separately, since groups differ in the size and number of pages.
    choices = [
        (number, (destination.group_numbers[number], *replicas))
        for number, holders in enumerate(parts)
        for replicas in holders.values()
    ]
    totals, assigned = Counter(kind for _, kind in choices), Counter[tuple[int, ...]]()
    chosen: list[set[int]] = [set() for _ in plans]
    for number, kind in choices:
        replicas = kind[1:]
        turn = assigned[kind] * len(replicas) // totals[kind] + rank
        chosen[replicas[turn % len(replicas)]].add(number)
        assigned[kind] += 1
    return Assignment(list(map(_shares_of, plans, chosen)), [], unserved)


def _unserved(destination: Layout, absent: Collection[int]) -> list[int]:
    """Return the groups whose required buffers are all absent, unless every buffer is absent."""
    if len(absent) == len(destination.buffers):
        return []
    required = [n for n, buffer in enumerate(destination.buffers) if not buffer.optional]
    served = {destination.group_numbers[number] for number in required if number not in absent}
    return sorted({destination.group_numbers[number] for number in required} - served)


def _flaw(together: bool, buffer: Buffer, parts: dict[_SourceShard, list[int]]) -> str | None:
    """Say why the sources cannot fill `buffer`, or return `None` if they can."""
    if not parts:
        return "none of the sources has it"
    if not together and max(map(len, parts.values())) > 1:
        return "several sources have it, and they are not the Ranks of one engine"
    return _coverage_flaw(tuple(parts), buffer.unit_bytes // buffer.itemsize, buffer.shard)


@lru_cache(maxsize=128)  # most layers are sharded alike
def _coverage_flaw(
    parts: tuple[_SourceShard, ...], elements: int, wanted: TokenShard
) -> str | None:
    """Say why the parts do not cover all the `elements` of each `wanted` unit exactly once."""
    for one, other in itertools.combinations(parts, 2):
        meet = all(a[0] < b[1] and b[0] < a[1] for a, b in zip(one.box, other.box, strict=True))
        if meet and common_units(one.shard, other.shard).fraction:
            return "two sources have shards of it that overlap and are not equal"
    covered = sum(
        math.prod(stop - start for start, stop in box) * common_units(shard, wanted).fraction
        for box, shard in parts
    )
    if (share := covered / (elements * wanted.fraction)) < 1:
        return f"the sources have only {float(share):.0%} of it"
    return None


def _shares_of(plan: PeerPlan, buffers: set[int]) -> list[Share]:
    """Return the runs of a plan's pairs whose destinations are among `buffers`."""
    shares = []
    for group_plan in plan.groups:
        first = 0
        for taken, run in itertools.groupby(
            pair.destination in buffers for pair in group_plan.pairs
        ):
            stop = first + len(list(run))
            if taken:
                shares.append(Share(group_plan, (first, stop)))
            first = stop
    return shares
